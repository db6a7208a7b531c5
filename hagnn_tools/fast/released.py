"""Whether the model files are still those that the tests prove the fast path equal to."""

import hashlib
import re
from pathlib import Path
from types import FunctionType, ModuleType

import graph_ops
import hagnn
import msgcn

# tests/test_fast_path.py says how to renew these.
DIGESTS = {graph_ops: "65cda661e8a911f0", hagnn: "bc19600a1b95eb64", msgcn: "aa70a2fd15931df6"}


def digest(source: str) -> str:
    """Of the code alone: comments and empty lines may change."""
    lines = (line.partition("#")[0].rstrip() for line in source.splitlines())
    return hashlib.sha256("\n".join(filter(None, lines)).encode()).hexdigest()[:16]


def _same(fresh: object, loaded: object) -> bool:
    """Whether a function, or each one in a class, has the same code."""
    if isinstance(fresh, FunctionType):
        return fresh.__code__ == getattr(loaded, "__code__", None)
    if isinstance(fresh, type) and re.fullmatch("graph_ops|hagnn|msgcn", fresh.__module__):
        return all(_same(part, vars(loaded or object).get(name)) for name, part in vars(fresh).items())
    return True


def is_released(module: ModuleType) -> bool:
    """Its file is, and so is what was loaded: a notebook may have replaced a function, or a file been put back."""
    try:
        source = Path(str(module.__file__)).read_text("utf-8-sig")
    except (OSError, UnicodeError):
        return False
    if digest(source) != DIGESTS[module]:
        return False
    fresh = {"__name__": module.__name__}
    exec(source, fresh)
    return all(_same(part, vars(module).get(name)) for name, part in fresh.items())
