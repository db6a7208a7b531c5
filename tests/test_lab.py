"""docs/lab.md runs on the copied files and gives its figures, and the toy graph is one where the parts matter."""

import re

import pytest
from conftest import ROOT, edit, run_beside_copies

import train
from data import toy_graph

PAGE = (ROOT / "docs" / "lab.md").read_text(encoding="utf-8")
BLOCKS = re.findall(r"```python\n(.*?)```", PAGE, re.S)
CHANGES = re.findall(r"```diff (\w+)\.py\n(.*?)```\s+\w+ then scores ([\d.]+)", PAGE, re.S)
FILES = ("hagnn", "msgcn", "graph_ops", "data")


def test_the_lab(tmp_path):
    out = run_beside_copies(tmp_path, "\n".join([*BLOCKS, "score('hagnn'), score('msgcn')"]), *FILES)
    assert {file.name for file in tmp_path.glob("*.png")} == {"fused.png", "attention.png"} and len(CHANGES) == 3
    papers = re.search(r"paper moves .* \[(.*)\]", out)[1].split(", ")
    assert {"0", "300"} <= set(papers)  # author 0's own
    for name in ("hagnn", "msgcn"):
        said = float(re.search(rf'score\("{name}"\)` (?:prints )?about (\d+\.\d)', PAGE)[1])
        assert float(re.search(rf"{name}: ([\d.]+)", out)[1]) == pytest.approx(said, abs=2)


@pytest.mark.parametrize(("model", "diff", "said"), CHANGES, ids=["gatv2", "eq12", "fusion"])
def test_each_change(tmp_path, model, diff, said):
    run_beside_copies(tmp_path, "", *FILES)
    old, new = ("".join(line[1:] for line in diff.splitlines(True) if line[0] == sign) for sign in "-+")
    edit(tmp_path / f"{model}.py", old, new)
    out = run_beside_copies(tmp_path, BLOCKS[0] + f"score('{model}')")
    assert len(diff.splitlines()) <= 5 and float(out.split()[1]) == pytest.approx(float(said), abs=2)


def test_each_part_matters_on_the_toy_graph():
    def accuracy(variant):
        return train.train(toy_graph(), dataset="toy", runs=5, variant=variant).results["mean"]["accuracy"]

    assert 0.85 <= (full := accuracy("full")) <= 0.95
    assert full - max(map(accuracy, ("wo-intra", "wo-inter", "wo-sw"))) >= 0.03


def test_a_defaults_intra_type_message_is_alive():
    model = train.train(toy_graph(), dataset="toy").model
    h, eta = model.projections["author"](), model.attention()["intra.author.0"]["eta"]
    added = model.intra["author"][0](h, model.fused["author"]) - h
    assert (added - added.mean(0)).norm() > 0.2 * h.norm() and eta.std() > 0.2 * eta.mean()
