"""The real Hub client, against a small Hub of our own on the loopback address."""

import hashlib
import json
import shutil
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import pytest
import torch
from diffusers import DDPMPipeline, DDPMScheduler
from huggingface_hub import constants, file_download, hf_api

import dualkern as dk
from dualkern.cli import main
from tests.models.test_loading import edit, tiny_unet
from tests.models.test_released_files import STORED

NAME, COMMIT = "someone/model", "a" * 40


class Repository(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        files = (file for file in hub.folder.rglob("*") if file.is_file())
        files = {str(file.relative_to(hub.folder)): file.read_bytes() for file in files}
        name = path.partition("/resolve/")[2].partition("/")[2]
        if path.startswith(f"/api/models/{NAME}/tree/"):
            tree = [{"type": "file", "path": n, "size": len(files[n]), "oid": n} for n in files]
            body = json.dumps(tree).encode()
        elif path.startswith(f"/api/models/{NAME}"):
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": NAME, "sha": COMMIT, "siblings": siblings}).encode()
        else:
            body = files.get(name, b"")
        self.send_response(200 if body else 404)
        if name and not body:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", len(body))
        self.end_headers()
        return name, body

    def do_GET(self):
        name, body = self.do_HEAD()
        if name.endswith((".safetensors", ".bin")):
            self.server.sent.add(name)
            body = body[:100] if self.server.drops else body
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), Repository) as server:
        server.folder, server.sent, server.drops = tmp_path / "repository", set(), False
        address = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", address)
        Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def publish(hub, dtype=torch.float32, **options):
    pipeline = DDPMPipeline(tiny_unet().to(dtype), DDPMScheduler())
    pipeline.save_pretrained(hub.folder, **options)
    return pipeline.unet.float().state_dict()


def assert_opens_as(weights):
    torch.testing.assert_close(dk.load(NAME).net.state_dict(), weights, rtol=0, atol=0)


@pytest.mark.parametrize("shard_size", ["1GB", "20KB"])
@pytest.mark.parametrize(("variant", "dtype"), [(None, torch.float32), ("fp16", torch.half)])
def test_one_variant_is_downloaded_and_then_opens_offline(hub, variant, dtype, shard_size):
    weights = publish(hub, dtype, variant=variant, max_shard_size=shard_size)
    needed = {f"unet/{path.name}" for path in hub.folder.rglob("*.safetensors")}
    publish(hub, torch.bfloat16, variant="bf16")
    publish(hub, safe_serialization=False)
    assert_opens_as(weights)
    assert hub.sent == needed
    constants.HF_HUB_OFFLINE = True
    assert_opens_as(weights)


@pytest.mark.parametrize("unreachable", [False, True])
def test_what_diffusers_has_cached_opens_offline(hub, unreachable, monkeypatch):
    publish(hub, max_shard_size="20KB")
    weights = publish(hub, torch.half, variant="fp16")
    DDPMPipeline.download(NAME, variant="fp16")
    if unreachable:
        monkeypatch.setattr(Repository, "handle", lambda _: None)
    else:
        constants.HF_HUB_OFFLINE = True
    assert_opens_as(weights)


def test_our_own_folder_comes_with_its_base_and_its_tables_adapters(hub):
    shutil.copytree(STORED / "upgraded", hub.folder)
    assert dk.load(NAME).tables[2].digest == dk.load(hub.folder).tables[2].digest


def test_a_dropped_download_gets_one_line_and_can_be_retried(hub, monkeypatch, capsys):
    weights, hub.drops = publish(hub), True
    monkeypatch.setattr(file_download, "time", SimpleNamespace(sleep=lambda _: None))
    assert main(["sample", NAME]) == 1
    assert f"dualkern: downloading {NAME} failed (peer closed" in capsys.readouterr().err
    constants.HF_HUB_OFFLINE = True
    with pytest.raises(FileNotFoundError, match=r"downloading it failed: .*offline"):
        dk.load(NAME)
    constants.HF_HUB_OFFLINE = hub.drops = False
    assert_opens_as(weights)


def test_a_network_that_is_refused_is_not_downloaded(hub):
    publish(hub)
    edit(hub.folder / "unet/config.json", _class_name="UNet2DConditionModel")
    with pytest.raises(ValueError, match="holds a UNet2DConditionModel"):
        dk.load(NAME)
    assert not hub.sent


def test_a_mistyped_name_or_path(hub):
    with pytest.raises(FileNotFoundError, match=r"not a folder.* downloading it failed: .*404"):
        dk.load("someone/typo")
    with pytest.raises(FileNotFoundError, match=r"bundled model \(cifar10, fashion-mnist\)$"):
        dk.load("./runs/typo")
    assert not Path("cache").exists()
