"""Nothing is lost: continuing, signals, kills, full disks, divergence and ranks."""

import json
import multiprocessing
import os
import random
import resource
import shutil
import signal
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import UNet2DModel

import dualkern as dk
from dualkern.cli import main
from dualkern.training import run as runs
from dualkern.training.objective import Objective
from dualkern.training.optimizer import Optimizer
from tests.processes import TWO_RANKS, contents, python
from tests.training.runs import (
    EVERYTHING,
    VARIATIONAL,
    command,
    finish,
    logged,
    saved_step,
    state,
    steps_of,
)

STORED = Path(__file__).parents[1] / "fixtures" / "run-1"

KILLED_IN_A_SAVE = """
import os
from dualkern.storage import tensors
from tests.training.runs import EVERYTHING, finish

def half_written(dense, path, metadata):
    real(dense, path, metadata)
    if '"step": 14' in metadata.get("record", ""):
        os.truncate(path, 1000)
        os.kill(os.getpid(), 9)

real, tensors.save_file = tensors.save_file, half_written
finish("run", 20, save_every=7, **EVERYTHING)
"""

RANKS = """
import atexit, os, signal

@atexit.register  # runs last
def no_thread_of_the_hosts_outlives_python():
    if ranks._groups:
        os._exit(7)

import dualkern as dk
from dualkern import ranks
from dualkern.sampling.job import sample_to
from tests.training.runs import EVERYTHING, VARIATIONAL, finish, saved_step, steps_of

finish("unbroken", 12, **EVERYTHING)
try:
    for progress in steps_of("broken", 12, **EVERYTHING):
        if progress.step == 6 and os.environ["RANK"] == "1":
            signal.raise_signal(signal.SIGTERM)
except KeyboardInterrupt:
    assert saved_step("broken") == 7
assert len(finish("broken", 12, **EVERYTHING)) == 5
sample_to(dk.Sampler(dk.load("broken"), 2), "samples.npz", 4, batch_size=2)
finish("two", 4, accumulate=2)
finish("bound", 1, accumulate=2, **VARIATIONAL)
finish("bound", 3, accumulate=2, **VARIATIONAL)
"""


def during(monkeypatch, owner, name, calls, action):
    """Passes the results of some calls of a method, counted from 1, through `action`."""
    real, seen = getattr(owner, name), []

    def wrapped(*arguments, **options):
        seen.append(1)
        result = real(*arguments, **options)
        return action(result) if len(seen) in calls else result

    monkeypatch.setattr(owner, name, wrapped)


def test_seven_steps_a_kill_in_a_save_and_five_more_equal_twelve():
    assert python("-c", KILLED_IN_A_SAVE).returncode == -signal.SIGKILL
    assert saved_step("run") == 7 and dk.load("run").shape == (3, 8, 8)  # an epoch has 5 steps
    assert finish("run", 12, **EVERYTHING) == finish("unbroken", 12, **EVERYTHING)[7:]
    assert contents("run") == contents("unbroken") and not list(Path("run").glob(".*draft*"))


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_more_steps_extend_a_run_and_fewer_change_nothing(precision):
    assert [len(finish("run", n, precision=precision)) for n in (3, 6, 6, 2)] == [3, 3, 0, 0]
    finish("unbroken", 6, precision=precision)
    assert contents("run") == contents("unbroken")


def test_a_dataset_with_random_augmentation_continues_exactly():
    class Noisy(torch.utils.data.Dataset):
        def __len__(self):
            return 6

        def __getitem__(self, index):
            return torch.rand(3, 8, 8) * random.random() * np.random.rand()

    broken = finish("run", 2, Noisy()) + finish("run", 4, Noisy(), workers=1)
    assert broken == finish("unbroken", 4, Noisy())


def test_conflicts_are_refused_by_name_and_moved_data_is_not_one():
    finish("run", 1)
    before = contents("run")
    np.save("other.npy", np.load("data.npz")["images"][::-1])
    for changes, message in [
        ({"seed": 1, "batch_size": 2}, "batch_size 4, not 2; seed 0, not 1"),
        ({"preset": "tiny"}, "preset '"),
        ({"prediction": "epsilon"}, "prediction 'dual', not 'epsilon'"),
        ({"data": "other.npy"}, "data '20 images"),
    ]:
        with pytest.raises(ValueError, match=message):
            finish("run", 2, **changes)
    assert contents("run") == before
    assert len(finish("run", 2, shutil.move("data.npz", "moved.npz"), accumulate=2)) == 1


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize(
    ("owner", "name", "kept"), [(Objective, "forward", 2), (Optimizer, "step", 3)]
)
def test_a_signal_saves_a_whole_step(monkeypatch, number, owner, name, kept):
    handler = signal.getsignal(number)
    during(monkeypatch, owner, name, [3], lambda result: signal.raise_signal(number) or result)
    with pytest.raises(KeyboardInterrupt):
        finish("run", 5)
    assert saved_step("run") == kept and signal.getsignal(number) == handler
    assert finish("run", 5) == finish("unbroken", 5)[kept:]


def test_workers_that_are_told_to_stop_still_serve_batches(monkeypatch):
    monkeypatch.setattr("dualkern.data.images.HELD_BYTES", 0)
    steps, others = steps_of("run", 8, workers=1), set(multiprocessing.active_children())
    next(steps)
    (worker,) = set(multiprocessing.active_children()) - others
    for number in (signal.SIGINT, signal.SIGTERM):
        os.kill(worker.pid, number)
    assert len(list(steps)) == 7 and worker.exitcode == 0


def test_the_command_says_that_it_was_interrupted_and_continues(monkeypatch, capsys):
    during(monkeypatch, Objective, "forward", [3], lambda _: signal.raise_signal(signal.SIGTERM))
    assert [main(command("run", 4)) for _ in range(3)] == [130, 0, 0]
    printed = capsys.readouterr().out
    assert "Trained steps 3 to 4" in printed and "already has 4 steps" in printed


def test_a_run_has_one_writer_and_stopping_early_saves_the_average():
    steps = steps_of("run", 100)
    *_, last = islice(steps, 3)
    with pytest.raises(OSError, match="another process"):
        finish("run", 100)
    steps.close()
    torch.testing.assert_close(dk.load("run").state_dict(), last.model.state_dict(), rtol=0, atol=0)
    assert not torch.equal(state("run", "average"), state("run", "weights"))
    unet = UNet2DModel.from_pretrained("run", subfolder="unet", low_cpu_mem_usage=False)
    assert torch.equal(unet.conv_out.weight, last.model.net.conv_out.weight)
    assert len({path.stat().st_mode for path in Path("run").rglob("[!.]*.*")}) == 1


def test_a_generator_that_is_never_closed_saves_when_python_exits(monkeypatch):
    hooks = []
    monkeypatch.setattr("atexit.register", hooks.append)
    steps = steps_of("run", 100)
    next(steps)
    hooks[0]()
    assert saved_step("run") == 1


def test_a_slow_run_is_saved_by_the_clock(monkeypatch):
    monkeypatch.setattr(runs, "SAVE_SECONDS", 0)
    assert [saved_step("run") for _ in steps_of("run", 3)] == [1, 2, 3]


def test_a_full_disk_leaves_the_checkpoint_whole():
    finish("run", 4)
    before, limits = contents("run"), resource.getrlimit(resource.RLIMIT_FSIZE)
    steps = steps_of("run", 6, save_every=6)
    next(steps)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"cannot write .*checkpoint"):
            next(steps)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents("run") | {"metrics.jsonl": b""} == before | {"metrics.jsonl": b""}
    assert len(finish("run", 6)) == 2 and [line["step"] for line in logged("run")] == [4, 6]


def test_a_model_that_lags_its_checkpoint_is_written_again(monkeypatch):
    finish("unbroken", 2)
    with monkeypatch.context() as patch:
        patch.setattr(runs.Run, "_export", lambda self: None)
        finish("run", 2)
    assert finish("run", 2) == [] and contents("run") == contents("unbroken")


def test_one_inf_is_skipped(monkeypatch):
    during(monkeypatch, Objective, "forward", [2], lambda x: x._replace(total=x.total * torch.inf))
    finish("run", 4)
    (line,) = logged("run")
    assert line["skipped"] == 1 and np.isfinite(list(line.values())).all()
    assert state("run").isfinite().all() and state("run", "optimizer.count").eq(3).all()


def test_repeated_nan_fails_and_keeps_the_last_good_checkpoint(monkeypatch, capsys):
    during(
        monkeypatch, Objective, "forward", range(4, 99), lambda x: x._make(y * np.nan for y in x)
    )
    assert main(command("run", 1000, save_every=2)) == 1
    assert "no longer finite at step 8" in capsys.readouterr().err
    assert saved_step("run") == 2 and state("run").isfinite().all()


def test_a_run_that_kept_nothing_begins_again_with_other_settings():
    with pytest.raises(FloatingPointError, match="keeps step 0"):
        finish("run", 100, learning_rate=1e30)
    assert finish("run", 2) == finish("fresh", 2) and contents("run") == contents("fresh")


def test_a_users_model_or_images_are_never_overwritten():
    finish("model", 1)
    os.remove("model/checkpoint.safetensors")
    before = contents(".")
    for out in ("model", "data.npz", "."):
        with pytest.raises(FileExistsError):
            finish(out, 2)
    assert contents(".") == before


def test_a_run_can_be_the_empty_working_folder(monkeypatch):
    os.mkdir("run")
    monkeypatch.chdir("run")
    finish(".", 1, "../data.npz", preset="../net.json")
    assert dk.load(".").shape == (3, 8, 8)


def test_a_checkpoint_that_is_a_pickle_or_newer_is_refused(monkeypatch):
    class Runs:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    with monkeypatch.context() as patch:
        patch.setattr(runs, "FORMAT_VERSION", 99)
        finish("run", 1)
    with pytest.raises(ValueError, match="format version 99"):
        finish("run", 2)
    torch.save(Runs(), "run/checkpoint.safetensors")
    with pytest.raises(ValueError, match="is damaged"):
        finish("run", 2)
    assert not Path("ran").exists()


def test_the_stored_run_opens_and_continues():
    """Every release must pass this with the files as they are."""
    run = shutil.copytree(STORED, "run")
    wanted = json.loads((STORED / "expected.json").read_text())
    out = dk.load(run)(torch.ones(1, 1, 8, 8), torch.tensor([500]))
    assert out.mean((0, 2, 3)).tolist() == pytest.approx(wanted["means"], abs=1e-5)
    losses = finish(run, 8, "pattern.npy", weighting="paper")
    assert losses == pytest.approx(wanted["next_losses"], rel=1e-4)


def test_two_ranks_train_stop_continue_and_sample_and_one_rank_goes_on():
    Path("ranks.py").write_text(RANKS)
    result = python(*TWO_RANKS, "ranks.py")
    assert result.returncode == 0, result.stderr
    assert torch.equal(state("broken", "weights"), state("unbroken", "weights"))
    assert contents("broken") == contents("unbroken")
    assert np.load("samples.npz")["images"].shape == (4, 8, 8, 3)

    alone = finish("one", 6)
    assert logged("two")[0] == pytest.approx(logged("one")[0], rel=1e-4)
    assert finish("two", 6) == pytest.approx(alone[4:], rel=1e-4)

    finish("bound alone", 3, **VARIATIONAL)
    histories = (state(run, "weights.importance") for run in ("bound", "bound alone"))
    torch.testing.assert_close(*histories, rtol=1e-3, atol=0)
