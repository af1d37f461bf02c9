"""Each mistake gets one line that names it, a failing exit, and no file."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import dualkern as dk
from dualkern.cli import main
from dualkern.models import unet
from dualkern.models.files import MANIFEST, WEIGHTS
from dualkern.models.sources import BUNDLED

CONFIG = "unet/config.json"


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(BUNDLED / "fashion-mnist", Path("model"))


@pytest.fixture
def complaint(model, capfd):
    def run(command):
        before = set(Path().rglob("*"))
        assert main(command.split()) == 1
        (line,) = capfd.readouterr().err.splitlines()
        assert set(Path().rglob("*")) == before
        return line

    return run


@pytest.mark.parametrize(
    ("file", "edit"),
    [
        (CONFIG, {"block_out_channels": [8, 8, 8]}),
        (CONFIG, {"block_out_channels": []}),
        (CONFIG, {"norm_num_groups": 0}),
        (CONFIG, {"norm_eps": "1e-5"}),
        (CONFIG, {"add_attention": False}),  # it would run, without some of its weights
        (MANIFEST, {"shape": [1, -4, 28]}),
        (MANIFEST, {"prediction": "epsilon"}),
        (MANIFEST, {"classes": ["coat"]}),
        (MANIFEST, {"alphas_cumprod": "linear"}),
    ],
)
def test_a_file_edited_by_hand_is_named(file, edit, model, complaint):
    (model / file).write_text(json.dumps(json.loads((model / file).read_text()) | edit))
    assert f"{model / file} cannot be used" in complaint("sample model")


@pytest.mark.parametrize(
    ("file", "edit", "message"),
    [
        (CONFIG, {"norm_num_groups": 8.0}, "norm_num_groups must be a whole number"),
        (CONFIG, {"layers_per_block": "1"}, "layers_per_block must be a whole number"),
        (CONFIG, {"sample_size": 28.0}, "sample_size must be a whole number"),
        (CONFIG, {"num_class_embeds": "10"}, "num_class_embeds must be a whole number"),
        (CONFIG, {"block_out_channels": [16, 32.0, 64]}, "each of block_out_channels must be"),
        (CONFIG, {"flip_sin_to_cos": "false"}, "flip_sin_to_cos must be true or false"),
        (MANIFEST, {"format_version": "1"}, "must be a whole number"),
        (MANIFEST, {"shape": [1, 28.0, 28]}, "each of shape must be a whole number"),
        (MANIFEST, {"clip": "1"}, "clip must be"),
        (MANIFEST, {"learned_variance": "false"}, "learned_variance must be true or false"),
    ],
)
def test_a_value_of_the_wrong_type_is_named(file, edit, message, model, complaint):
    (model / file).write_text(json.dumps(json.loads((model / file).read_text()) | edit))
    line = complaint("sample model")
    assert message in line and str(model / file) in line


@pytest.mark.parametrize("kind", [RuntimeError, OSError, AttributeError])
def test_a_failure_to_import_diffusers_is_blamed_on_no_file(kind, complaint, monkeypatch):
    def broken():
        raise kind("Failed to import diffusers.models because of:\nhuggingface-hub is too new")

    monkeypatch.setattr(unet, "unet_class", broken)
    line = complaint("sample model")
    assert "huggingface-hub is too new" in line and "model/unet" not in line


def test_half_a_download(model, complaint):
    (model / WEIGHTS).write_bytes((model / WEIGHTS).read_bytes()[:100_000])
    assert "damaged or incomplete; fetch them again" in complaint("sample model")
    (model / WEIGHTS).unlink()
    assert "has no diffusion_pytorch_model.safetensors" in complaint("sample model")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_configs_as_windows_saves_them(encoding, model):
    for file in (CONFIG, MANIFEST):
        (model / file).write_text((model / file).read_text(), encoding, newline="\r\n")
    assert dk.load(model).shape == (1, 28, 28)


@pytest.mark.parametrize(
    "command",
    [
        "sample --out {}/x.png",
        "train model --out {}/run",
        "upgrade model --out {}/dual",
        "tune model --steps 2 --out {}/tuned",
        "inspect --out {}/figures",
        "eval model --data model --json {}/scores",
        "bench sample tiny --json {}/speeds",
    ],
)
def test_an_output_that_cannot_be_written_is_found_first(command, model, complaint):
    assert "cannot write in" in complaint(command.format(model / MANIFEST))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("sample --num 99999999999 --out images", "num must be a whole number from 1 to"),
        ("inspect --num 99999999999", "num must be a whole number from 1 to"),
        ("train model --out run --batch-size 99999999999", "batch_size must be"),
        ("eval model --data absent", "absent: No such file or directory; check the name"),
        ("bench ops --op dual_step nothing --json speeds", "got 'nothing'"),
        ("sample --device hpu", "no such device"),
    ],
)
def test_absurd_options(command, message, complaint):
    assert message in complaint(command)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("torch.empty(1 << 60)", "not enough memory; lower --batch-size"),
        ("{}['net']", "KeyError: 'net'; set DUALKERN_TRACEBACK=1"),
    ],
)
def test_a_fault_in_the_users_code(body, message, complaint, monkeypatch):
    Path("mine.py").write_text(f"import torch\ndef build(): {body}")
    assert message in complaint("sample mine.py:build")
    monkeypatch.setenv("DUALKERN_TRACEBACK", "1")
    with pytest.raises((KeyError, RuntimeError)):
        main(["sample", "mine.py:build"])


@pytest.mark.parametrize("kills_for_memory", [0, 1])
def test_a_kill_is_explained_only_if_it_was_for_memory(kills_for_memory, tmp_path):
    # A pipe stands in for the kernel's counters, so that the first reading is waited for.
    program = f"""
import os, signal
from dualkern.cli import errors, main, sample
os.mkfifo("counters")
errors._KERNEL_COUNTERS = "counters"
def run(options):
    with open("counters", "w") as pipe:
        pipe.write("oom_kill 0")
    os.remove("counters")
    with open("counters", "w") as file:
        file.write("oom_kill {kills_for_memory}")
    os.kill(os.getpid(), signal.SIGKILL)
sample.run = run
main(["sample"])
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True)
    assert done.returncode == -9
    assert done.stderr.count(b"not enough memory; lower --batch-size") == kills_for_memory


def test_an_option_that_does_not_parse(capfd):
    with pytest.raises(SystemExit, match="2"):
        main(["sample", "--steps", "ten"])
    (line,) = capfd.readouterr().err.splitlines()
    assert "--steps" in line and "dualkern sample --help" in line


def test_a_bare_unet_needs_a_schedule_and_our_own_folder_refuses_one(model):
    assert dk.load(model / "unet", schedule=dk.Schedule.cosine()).prediction == "dual"
    with pytest.raises(ValueError, match="has its own schedule"):
        dk.load(model, schedule=dk.Schedule.cosine())
