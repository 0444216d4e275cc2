"""Download weights from a local HTTP server."""

import io
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer, ThreadingHTTPServer

import pytest
import safetensors.torch
import timm
import torch
from detectron2.utils.file_io import Detectron2Handler, PathManager

from align_det.checkpoint import ZOO, download, read_checkpoint
from align_det.checkpoint.download import Download
from align_det.checkpoint.zoo import ZooModel
from tests.helpers import get_error_message


@pytest.fixture
def publish(tmp_path, monkeypatch):
    monkeypatch.setenv("FVCORE_CACHE", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(download, "RETRY_DELAYS_SECONDS", (0, 0, 0))
    files = {}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            content, length = files[self.path]
            self.send_response(200)
            self.send_header("Content-Length", str(length or len(content)))
            self.end_headers()
            self.wfile.write(content)

    def publish_file(path, content, length=None):
        files[path] = content, length
        return f"http://127.0.0.1:{server.server_port}{path}"

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield publish_file
        server.shutdown()


def serialize_weight(value, file_format):
    weights = {"weight": torch.tensor([value])}
    if file_format == "safetensors":
        return safetensors.torch.save(weights)
    if file_format == "pkl":
        return pickle.dumps({"model": {"weight": weights["weight"].numpy()}})
    torch.save(weights, stream := io.BytesIO(), _use_new_zipfile_serialization=file_format == "pth")
    return stream.getvalue()


@pytest.mark.parametrize("file_format", ["safetensors", "pkl", "pth", "pt"])
def test_read_checkpoint_url_with_query_downloads_without_telemetry(file_format, publish, caplog):
    paths = [
        f"/w.{file_format}?download=true",
        f"/w.{file_format}?signature=a/{'b' * 300}",
        f"/get?file=w.{file_format}",
    ]
    for value, path in enumerate(paths):
        assert read_checkpoint(publish(path, serialize_weight(value, file_format))).model["weight"].item() == value
    assert "telemetry" not in caplog.text


def test_read_checkpoint_truncated_download_is_not_cached(publish):
    content = serialize_weight(1, "pth")
    assert "cannot be downloaded" in get_error_message(read_checkpoint, publish("/w.pth", content[:99], len(content)))
    assert read_checkpoint(publish("/w.pth", content)).model["weight"].item() == 1


class FaultyHandler(BaseHTTPRequestHandler):
    """Apply the next of `server.faults` to each request, and serve `server.content` correctly after the last."""

    def do_GET(self):
        server = self.server
        fault = server.faults.pop(0) if server.faults else None
        server.ranges.append(self.headers["Range"])
        if fault == "stall_before_headers":
            server.closing.wait()
            return
        if isinstance(fault, int):
            self.send_error(fault)
            return
        if fault == "new_version":
            server.content, server.etag = server.content[::-1], '"2"'
        is_partial = server.supports_range and self.headers["Range"] and self.headers["If-Range"] == server.etag
        start = int(self.headers["Range"][6:-1]) if is_partial and fault != "wrong_range" else 0
        body = server.content[start : start + 100 if fault == "short_range" else None]
        self.send_response(206 if is_partial else 200)
        if is_partial:
            self.send_header("Content-Range", f"bytes {start}-{start + len(body) - 1}/{len(server.content)}")
        self.send_header("ETag", server.etag)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[:100] if fault in ("drop", "stall") else body)
        if fault == "stall":
            server.closing.wait()


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("FVCORE_CACHE", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(download, "TIMEOUT_SECONDS", 0.5)
    monkeypatch.setattr(download, "RETRY_DELAYS_SECONDS", (0, 0))
    with ThreadingHTTPServer(("127.0.0.1", 0), FaultyHandler) as server:
        server.content, server.etag, server.supports_range = serialize_weight(1, "pth"), '"1"', True
        server.faults, server.ranges, server.closing = [], [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}/detectron2/"
        monkeypatch.setattr(Detectron2Handler, "S3_DETECTRON2_PREFIX", server.url)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.closing.set()
        server.shutdown()


@pytest.mark.parametrize(
    ("faults", "expected_offsets"),
    [
        (["stall"], [0, 100]),
        (["stall_before_headers"], [0, 0]),
        (["drop"] * 5, [0, 100, 200, 300, 400, 500]),  # more than the retries, since each makes progress
        (["drop", 503], [0, 100, 100]),
        (["drop", "new_version"], [0, 100]),
        (["drop", "wrong_range"], [0, 100, 0]),
        (["drop", "short_range"], [0, 100, 200]),
    ],
)
def test_download_transient_fault_resumes(faults, expected_offsets, server):
    server.faults += faults
    assert Download.from_url(server.url).fetch().read_bytes() == server.content
    assert server.ranges == [f"bytes={offset}-" if offset else None for offset in expected_offsets]


def test_download_range_ignored_restarts(server):
    server.supports_range, server.faults = False, ["drop"]
    assert Download.from_url(server.url).fetch().read_bytes() == server.content


def test_download_range_ignored_and_always_dropped_stops_retrying(server):
    server.supports_range, server.faults = False, ["drop"] * 10
    assert "cannot be downloaded" in get_error_message(read_checkpoint, server.url)
    assert len(server.ranges) == 3


def test_download_http_404_is_not_retried(server):
    server.faults = [404]
    assert "cannot be downloaded (HTTP 404 Not Found)" in get_error_message(read_checkpoint, server.url)


@pytest.mark.parametrize("scheme", ["http", "zoo", "detectron2"])
def test_read_checkpoint_stalled_server_times_out(scheme, server, tmp_path, monkeypatch):
    monkeypatch.setattr(download, "RETRY_DELAYS_SECONDS", ())
    monkeypatch.setitem(ZOO, "demo", ZooModel("demo", 0.0, server.url))
    server.faults = ["stall"]
    source = {"http": server.url, "zoo": "zoo://demo", "detectron2": "detectron2://a/w.pth"}[scheme]
    assert f"{source}: cannot be downloaded (timed out)" in get_error_message(read_checkpoint, source)
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and file.suffix != ".lock"]


def test_download_concurrent_callers_share_one_transfer(server):
    server.faults = ["stall"]
    with ThreadPoolExecutor(2) as pool:
        contents = list(pool.map(lambda _: Download.from_url(server.url).fetch().read_bytes(), range(2)))
    assert contents == [server.content] * 2
    assert server.ranges == [None, "bytes=100-"]


def test_detectron2_scheme_file_cached_by_iopath_is_reused(server):
    PathManager.get_local_path(server.url + "a/w.pth")
    server.content = serialize_weight(2, "pth")
    assert read_checkpoint("detectron2://a/w.pth").model["weight"].item() == 1


def test_timm_scheme_model_outside_hub_resumes(server, tmp_path, monkeypatch):
    name = "test_resnet.r160_in1k"
    pretrained = replace(timm.get_pretrained_cfg(name), hf_hub_id=None, url=server.url + "w.pth")
    monkeypatch.setitem(timm.models._registry._model_pretrained_cfgs, name, pretrained)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    expected = timm.create_model(name).state_dict()
    torch.save(expected, stream := io.BytesIO())
    server.content, server.faults = stream.getvalue(), ["drop"]
    assert read_checkpoint(f"timm://{name}").original_weights["fc.weight"].equal(expected["fc.weight"])
    assert server.ranges == [None, "bytes=100-"]
