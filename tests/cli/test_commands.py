import json
import subprocess
import sys
from dataclasses import asdict

import numpy as np
import pytest
import torch
from PIL import Image

import dualkern as dk
from dualkern import doctor
from dualkern.bench import cases
from dualkern.cli import main, train

QUICK = ["--num", "4", "--steps", "2", "--device", "cpu"]


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch, request):
    monkeypatch.setenv("PYTHONPATH", str(request.config.rootpath))
    monkeypatch.chdir(tmp_path)


def test_sampling_reports_speed_and_backend_and_never_overwrites(tmp_path, capsys):
    assert main(["sample", *QUICK]) == main(["sample", *QUICK, "--seed", "1"]) == 0
    printed = capsys.readouterr().out
    assert "images per second" in printed and "backend: cpu (C++" in printed
    first = (tmp_path / "samples.png").read_bytes()
    assert Image.open("samples-2.png").size == (62, 62)
    again = ["sample", *QUICK, "--seed", "1", "--out", "samples.png"]
    assert main(again) == 1 and (tmp_path / "samples.png").read_bytes() == first
    assert main([*again, "--overwrite"]) == 0 and (tmp_path / "samples.png").read_bytes() != first


def test_train_then_sample():
    np.save("data.npy", np.zeros((4, 12, 20, 3), np.uint8))
    options = ["--size", "8", "--steps", "2", "--batch-size", "2"]
    assert main(["train", "data.npy", "--out", "run", *options]) == 0
    assert main(["sample", "run", *QUICK, "--out", "samples.npz"]) == 0
    assert np.load("samples.npz")["images"].shape == (4, 8, 8, 3)


def test_the_help_of_train_states_the_real_defaults():
    for name, default in asdict(dk.Recipe()).items():
        kind, text = train._SETTINGS[name]
        assert default is None or kind is bool or str(default) in text


def test_a_model_from_a_factory(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import dualkern as dk\n"
        "def white():\n"
        "    return dk.Denoiser(lambda x, t: 0 * x + 1, dk.Schedule.cosine(), 'sample', (1, 2, 2))"
    )
    assert main(["sample", "mine.py:white", *QUICK, "--out", "pictures"]) == 0
    assert np.array(Image.open("pictures/000003.png")).tolist() == [[255, 255]] * 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("sample nowhere", "not a folder or a bundled model"),
        ("sample .", "not a model folder"),
        ("sample --steps 0", "steps must be"),
        ("sample --num 0", "num must be"),
        ("sample --device cuda:99", "torch sees"),
        ("sample --device cpu --backend cuda", "not available"),
        ("train missing.npy --out run", "missing.npy"),
        ("train . --out run --batch-size 0", "batch_size must be"),
        ("train . --out run", "holds no images"),
        ("bench ops --op nothing", "op must be one of"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(arguments, message, capsys, tmp_path):
    assert main(arguments.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not list(tmp_path.iterdir())


def test_doctor_through_python_m():
    command = [sys.executable, "-m", "dualkern", "doctor"]
    lines = subprocess.check_output(command, text=True).splitlines()
    assert [line.split()[0] for line in lines[-4:]] == ["reference", "cpu", "cuda", "triton"]
    assert "ok, the default on cpu" in lines[-3]


def test_doctor_fails_when_a_backend_is_wrong(monkeypatch, capsys):
    real = doctor.ops.q_sample
    monkeypatch.setattr(doctor, "BACKENDS", ["cpu"])
    monkeypatch.setattr(
        doctor.ops, "q_sample", lambda x, *a: real(x, *a) * (1.001 if x.itemsize == 4 else 1)
    )
    assert main(["doctor"]) == 1 and "FAILED" in capsys.readouterr().out


def test_bench_writes_its_report(tmp_path):
    case = ["--op", "dual_step", "--shape", "2x3x8x8", "--layout", "nchw", "--dtype", "float32"]
    assert main(["bench", "ops", *case, "--seconds", "0.01", "--json", "report.json"]) == 0
    (result,) = json.loads((tmp_path / "report.json").read_text())["results"]
    assert tuple(result["us"]) == cases.VARIANTS and result["error"] < 1e-5


@pytest.mark.parametrize("op", cases.OPS)
def test_the_benchmark_peer_computes_the_same_thing(op):
    calls = cases.variants(cases.Case(op, (4, 3, 8, 8), "nchw", "float32"), torch.device("cpu"))
    torch.testing.assert_close(calls["dualkern"](), calls["eager"](), rtol=1e-4, atol=1e-5)
