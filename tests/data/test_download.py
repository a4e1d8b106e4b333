import hashlib
import http.server
import io
import zipfile
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from cdfsl_jax import InputError
from cdfsl_jax.data.download import Archive
from tests.helpers import load

IDS = ("2750/Forest/Forest_1.jpg", "2750/River/River_1.jpg")


@pytest.fixture
def server(serve, monkeypatch, tmp_path):
    """Stands in for EuroSAT's host."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as zipped:
        for name in IDS:
            zipped.writestr(name, np.random.default_rng(0).bytes(100_000))
    state = SimpleNamespace(body=buffer.getvalue(), stop_at=None, honours_ranges=True, status=200, ranges=[])

    class Host(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            state.ranges.append(self.headers["Range"])
            start = int(self.headers["Range"][6:-1]) if self.headers["Range"] and state.honours_ranges else 0
            self.send_response(206 if start else state.status)
            self.send_header("Content-Length", str(len(state.body) - start))
            self.end_headers()
            self.wfile.write(state.body[start : state.stop_at])

    archive = Archive(f"{serve(Host)}/EuroSAT.zip", len(state.body), hashlib.sha256(state.body).hexdigest())
    monkeypatch.setattr("cdfsl_jax.data.benchmarks.eurosat.ARCHIVE", archive)
    monkeypatch.setenv("CDFSL_CACHE", str(tmp_path))
    return state


def test_it_downloads_once_however_many_ask(server, capsys):
    with ThreadPoolExecutor(3) as pool:
        assert [dataset.ids for dataset in pool.map(load, ["eurosat"] * 3, [""] * 3)] == [IDS] * 3
    assert load("eurosat", "").ids == IDS
    assert server.ranges == [None]
    assert "Downloading: 100%" in capsys.readouterr().err


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_an_interrupted_transfer_goes_on(server, tmp_path, honours_ranges):
    server.stop_at, server.honours_ranges = 150_000, honours_ranges
    with pytest.raises(InputError, match="interrupted after 150,000"):
        load("eurosat", "")
    assert not (tmp_path / "EuroSAT").exists()
    server.stop_at = None
    assert load("eurosat", "").ids == IDS
    assert server.ranges == [None, "bytes=150000-"]


@pytest.mark.parametrize(
    "spoil", [lambda body: b"?" + body[1:], lambda body: b"<html>Log in", lambda body: body + b"!"]
)
def test_a_wrong_checksum_leaves_nothing(server, tmp_path, spoil):
    sound, server.body = server.body, spoil(server.body)
    with pytest.raises(InputError, match="wrong checksum"):
        load("eurosat", "")
    assert not [path for path in tmp_path.iterdir() if path.suffix != ".lock"]
    server.body = sound
    assert load("eurosat", "").ids == IDS


def test_a_refusal_says_how_to_do_it_by_hand(server):
    server.status = 404
    with pytest.raises(InputError, match=r"404.*unpack http.*EuroSAT\.zip yourself"):
        load("eurosat", "")
