"""Extractors here have random weights, read from files, so that nothing is downloaded."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from huggingface_hub.errors import HTTPError
from PIL import Image

import dualkern as dk
from dualkern.cli import main
from dualkern.evaluation.features import through_jpeg
from dualkern.evaluation.scores import moments

timm = pytest.importorskip("timm")
PIXELS = np.random.default_rng(0).integers(0, 256, (12, 28, 28), np.uint8)
SMALL = "--extractor timm:test_resnet.r160_in1k --weights small.safetensors --extractor-size 32"


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TORCH_HOME", "cache")
    np.save("data.npy", PIXELS)
    torch.manual_seed(0)
    safetensors.torch.save_file(timm.create_model("test_resnet").state_dict(), "small.safetensors")


def small(size=32):
    return dk.Extractor("timm:test_resnet.r160_in1k", "small.safetensors", size)


@pytest.mark.parametrize(
    ("level", "precision"),
    [
        (torch.backends, "tf32"),
        (torch.backends.cudnn, "ieee"),
        (torch.backends.cuda.matmul, "tf32"),
        (torch.backends.mkldnn.conv, "bf16"),
    ],
)
def test_features_ignore_the_callers_precision_and_leave_it_as_it_was(level, precision):
    def settings():
        return [op.fp32_precision for op in ops]

    backends, during = torch.backends, set()
    ops = backends.cudnn.conv, backends.cuda.matmul, backends.mkldnn.conv, backends.mkldnn.matmul
    pixels = torch.from_numpy(PIXELS[:, None])
    defaults, wanted = settings(), small()(pixels)
    before, level.fp32_precision = level.fp32_precision, precision
    try:
        chosen, extractor = settings(), small()
        extractor._net.register_forward_pre_hook(lambda *_: during.update(settings()))
        assert torch.equal(extractor(pixels), wanted)
        assert during == {"ieee"} and settings() == chosen
    finally:
        level.fp32_precision = before
    assert settings() == defaults


def test_a_dropped_download_of_an_extractor_is_named(monkeypatch):
    def dropped(*_, **__):
        raise HTTPError("peer closed connection")

    monkeypatch.setattr(timm, "create_model", dropped)
    with pytest.raises(OSError, match=r"cannot download .*peer closed"):
        dk.Extractor("dinov2")


def test_a_model_scores_as_its_saved_images_do_and_the_settings_are_recorded(capsys):
    settings = "--num 6 --steps 2 --seed 3 --gate x"
    assert main(f"sample {settings} --out images".split()) == 0
    assert main(f"eval fashion-mnist --data data.npy {settings} {SMALL} --json a.json".split()) == 0
    assert main(f"eval images --data data.npy {SMALL} --json b.json".split()) == 0
    drawn, saved = (json.loads(Path(name).read_text()) for name in ("a.json", "b.json"))
    for score in ("fid", "kid", "kid_error", "precision", "recall"):
        assert drawn[score] == saved[score]
    assert drawn["fid"] > 0 and "KID × 1000" in capsys.readouterr().out
    assert drawn["samples"].items() >= {"solver": "unipc", "gate": "x", "num": 6, "seed": 3}.items()
    assert (drawn["data"]["crop"], drawn["extractor"]["resize"]) == ("centre", "bicubic to 32")


def test_the_cache_is_used_and_never_stale(monkeypatch):
    np.save("samples.npy", PIXELS[:5] // 2)
    seen, call = [], dk.Extractor.__call__
    extractors = small(), small(size=40)
    monkeypatch.setattr(dk.Extractor, "__call__", lambda s, x: seen.append(len(x)) or call(s, x))

    def images_read(extractor=extractors[0], **options):
        seen.clear()
        return dk.evaluate("samples.npy", "data.npy", extractor, **options)["fid"], sum(seen)

    first, again = images_read(), images_read()
    assert (first[1], again) == (17, (first[0], 5))
    assert images_read(extractors[1])[1] == 17 and images_read(data_num=8)[1] == 13
    np.save("data.npy", PIXELS // 3)
    assert images_read()[0] != first[0]


def test_published_statistics_give_the_same_fid():
    np.save("samples.npy", PIXELS // 2)
    mean, covariance = moments(small()(torch.tensor(PIXELS)[:, None]))
    np.savez("statistics.npz", mu=mean.numpy(), sigma=covariance.numpy())
    published, direct = (
        dk.evaluate("samples.npy", data, small()) for data in ("statistics.npz", "data.npy")
    )
    assert published["fid"] == pytest.approx(direct["fid"]) and published["kid"] is None
    np.savez("other.npz", mu=np.zeros(3), sigma=np.eye(3))
    with pytest.raises(ValueError, match="describes 3 features"):
        dk.evaluate("samples.npy", "other.npz", small())


def test_the_fid_inception_from_local_weights(monkeypatch):
    library = pytest.importorskip("torch_fidelity.feature_extractor_inceptionv3")
    with monkeypatch.context() as patch:
        patch.setattr(library, "load_state_dict_from_url", lambda *a, **k: None)
        patch.setattr(library.FeatureExtractorInceptionV3, "load_state_dict", lambda *a: None)
        theirs = library.FeatureExtractorInceptionV3("inception", ["2048"])
    torch.save(theirs.state_dict(), "inception.pth")
    pixels = torch.tensor(PIXELS[:1])[:, None]
    found = dk.Extractor(weights="inception.pth")(pixels)
    torch.testing.assert_close(found, theirs(pixels.expand(-1, 3, -1, -1))[0], rtol=1e-3, atol=1e-9)


def test_a_failed_download_names_the_remedy(monkeypatch):
    def refuse(*arguments, **options):
        raise OSError("no route")

    monkeypatch.setattr(
        "torch_fidelity.feature_extractor_inceptionv3.load_state_dict_from_url", refuse
    )
    with pytest.raises(OSError, match=r"no route.*local file"):
        dk.Extractor()


def test_weights_cannot_run_code():
    class Planted:
        def __reduce__(self):
            return os.mkdir, ("planted",)

    torch.save(Planted(), "planted.pth")
    with pytest.raises(ValueError, match="tensors alone"):
        dk.Extractor(weights="planted.pth")
    assert not Path("planted").exists()


def test_jpeg_is_what_a_saved_file_would_hold():
    Image.fromarray(PIXELS[0]).save("a.jpg")
    found = through_jpeg(torch.tensor(PIXELS[:1])[:, None])[0, 0]
    assert found.tolist() == np.array(Image.open("a.jpg")).tolist() != PIXELS[0].tolist()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (f"data.npy --data data.npy {SMALL} --num 3", "num must be"),
        (f"data.npy --data missing {SMALL}", "missing"),
        (f"data.npy --data data.npy {SMALL} --json data.npy", "already exists"),
        ("data.npy --data data.npy --extractor clip", "extractor must be"),
        ("data.npy --data data.npy --extractor-size 64", "299 pixels"),
        ("data.npy --data data.npy --weights small.safetensors", "cannot build inception"),
        ("nowhere --data data.npy", "not a folder or a bundled model"),
    ],
)
def test_bad_input_gets_one_line(arguments, message, capsys):
    assert main(["eval", *arguments.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
