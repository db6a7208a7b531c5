"""Downloads, against a server on this machine."""

import hashlib
import shutil
import ssl
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import train
from hagnn_tools import catalog


@pytest.fixture
def serve(hgb, tmp_path, monkeypatch):
    (hgb / "link.dat.test").write_text("11\t12\t0\t1\n")
    (hgb / "Small_ini_0_label.txt").write_text("11 11\n12 13\n")  # pairs without labels are a valid download
    archive, asked, servers = Path(shutil.make_archive(tmp_path / "a", "zip", hgb)).read_bytes(), [], []
    monkeypatch.setattr(catalog, "TIMEOUT", 0.5)
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            _, kind, name = self.path.split("/")
            asked.append(kind)
            if kind == "silent":
                return time.sleep(1)
            body = archive if name.endswith(".zip") else (hgb / name).read_bytes()
            self.send_response(404 if kind == "missing" or (kind, name) == ("half", "link.dat") else 200)
            self.end_headers()
            self.wfile.write({"page": b"<html>", "cut": body[:300]}.get(kind, body))

    def start(kinds, checksum=True, folder=False, context=None):
        servers.append(server := ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        if context:
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        files = {n: (hgb / n).read_bytes() for n in ("node.dat", "link.dat")} if folder else {"S.zip": archive}
        sums = {name: hashlib.sha256(body).hexdigest() * checksum for name, body in files.items()}
        urls = tuple(f"http{'s' * bool(context)}://127.0.0.1:{server.server_port}/{kind}/{{file}}" for kind in kinds)
        monkeypatch.setitem(
            catalog.DATASETS, "small", catalog.Dataset("S" if folder else "S.zip", sums, urls, "PAGE", "TERMS")
        )
        return asked

    yield start
    for server in servers:
        server.shutdown()


@pytest.mark.parametrize("checksum", [True, False])
def test_sources_are_tried_in_order_and_once(cli, serve, tmp_path, checksum):
    kinds = ["missing", "page", "cut", "silent", "good"]
    asked = serve([*kinds, "unused"], checksum)
    for first in (True, False):
        assert cli.call(train, "--dataset", "SMALL", "--data-dir", tmp_path / "data", "--describe") == 0
        assert asked == kinds and ("TERMS" in cli.err) == first and "16 nodes" in cli.out
    assert [file.name for file in (tmp_path / "data").iterdir()] == ["S.zip"]


def test_a_folder_arrives_whole_or_not_at_all(cli, serve, tmp_path):
    serve(["half", "page"], folder=True)
    message = cli.refusal("--dataset", "small", "--data-dir", data := tmp_path / "data")
    assert f"node.dat, link.dat by hand from PAGE into {data / 'S'}" in message and not list(data.iterdir())
    serve(["good"], folder=True)
    assert catalog.load("small", data).num_nodes == {"type0": 12, "type1": 4}


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_an_untrusted_certificate_is_refused(cli, serve, tmp_path):
    request = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=127.0.0.1"
    subprocess.run(request.split(), cwd=tmp_path, check=True, capture_output=True)
    (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(tmp_path / "cert", tmp_path / "key")
    serve(["good"], context=context)
    message = cli.refusal("--dataset", "small", "--data-dir", tmp_path / "data")
    assert "CERTIFICATE_VERIFY_FAILED" in message and "SSL_CERT_FILE" in message
