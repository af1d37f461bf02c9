"""Long jobs: streamed to disk, continued, and shared among ranks."""

import json
import signal
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import dualkern as dk
from dualkern.data.output import to_arrays
from dualkern.sampling import destinations
from dualkern.sampling.destinations import RECORD
from dualkern.sampling.job import sample_to
from dualkern.storage import locked
from tests.helpers import SCHEDULE, SmallNet
from tests.processes import TWO_RANKS, contents, python

STREAMED = ["folder", "samples.npz"]
JOB = {"num": 11, "batch_size": 3}
SCRIPT = """
import os, sys
from dualkern.sampling import destinations
from tests.sampling.test_jobs import JOB, sample_to, sampler

if "KILL" in os.environ:  # in the middle of writing a file
    real, calls = destinations.np.save, []
    def save(path, samples):
        real(path, samples)
        calls.append(path)
        if len(calls) == 3:
            os.kill(os.getpid(), 9)
    destinations.np.save = save
for out in sys.argv[1:]:
    sample_to(sampler(), out, **JOB)
"""


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("job.py").write_text(SCRIPT)


def sampler(net=None, shape=(3, 4, 8), **options):
    model = dk.Denoiser(net or SmallNet(), SCHEDULE, shape=shape, clip=1.0)
    return dk.Sampler(model, **{"steps": 2, "eta": 1.0} | options)


def interrupt(out, batches=2, **job):
    def count(module, inputs):
        calls.append(1)
        if len(calls) > 2 * batches:
            raise KeyboardInterrupt

    calls, net = [], SmallNet()
    net.register_forward_pre_hook(count)
    with pytest.raises(KeyboardInterrupt):
        sample_to(sampler(net), out, **JOB | job)


def test_each_destination_holds_the_same_pixels_and_the_settings():
    for name in ("grid.png", *STREAMED):
        sample_to(sampler(), name, **JOB)
    wanted = to_arrays(sampler().sample(**JOB))
    assert np.array_equal(np.load("samples.npz")["images"], wanted)
    assert np.array_equal([Image.open(p) for p in sorted(Path("folder").glob("*.png"))], wanted)
    assert np.array_equal(np.array(Image.open("grid.png"))[8:12, 12:20], wanted[5])
    for record in (Path("folder", RECORD), Path("samples.npz.json")):
        assert json.loads(record.read_text()).items() >= {"steps": 2, "eta": 1.0, **JOB}.items()


def test_latents_are_kept_as_floats():
    latent = sampler(lambda x, t: torch.cat([x, x, x[:, :1]], 1), (4, 3, 3), clip=None)
    sample_to(latent, "latents.npz", 2)
    assert np.array_equal(np.load("latents.npz")["images"], latent.sample(2))


@pytest.mark.parametrize("name", STREAMED)
def test_an_interrupted_job_continues_and_a_finished_one_is_left_alone(name):
    sample_to(sampler(), Path("unbroken", name), **JOB)
    interrupt(Path("broken", name))
    assert [sample_to(sampler(), Path("broken", name), **JOB).drawn for _ in range(2)] == [5, 0]
    assert contents("broken") == contents("unbroken")


@pytest.mark.parametrize("failing", [0, 4], ids=["first", "last"])
def test_a_batch_that_cannot_be_written_ends_the_job(failing, monkeypatch):
    write = destinations.Archive.write

    def write_or_fail(self, batch, samples):
        if batch.start == failing:
            raise OSError("the disk is full")
        write(self, batch, samples)

    monkeypatch.setattr(destinations.Archive, "write", write_or_fail)
    with pytest.raises(OSError, match="the disk is full"):
        dk.sample_to(dk.Sampler(dk.load(), 1), "out.npz", 6, batch_size=2)
    assert not Path("out.npz").exists()


def test_a_killed_job_continues():
    assert python("job.py", "killed/a.npz", KILL="1").returncode == -signal.SIGKILL
    assert sample_to(sampler(), "killed/a.npz", **JOB).drawn == 5
    assert sorted(path.name for path in Path("killed").iterdir()) == ["a.npz", "a.npz.json"]
    sample_to(sampler(), "unbroken/a.npz", **JOB)
    assert contents("killed") == contents("unbroken")


def test_missing_and_empty_pictures_are_drawn_again():
    sample_to(sampler(), "folder", **JOB)
    whole = contents("folder")
    Path("folder/000001.png").unlink()
    Path("folder/000010.png").write_bytes(b"")
    assert sample_to(sampler(), "folder", **JOB).drawn == 5 and contents("folder") == whole


def test_two_ranks_continue_a_job_and_give_the_bytes_of_one_process():
    names = ["grid.png", *STREAMED]
    interrupt("two/folder", batches=1)
    result = python(*TWO_RANKS, "job.py", *(f"two/{name}" for name in names))
    assert result.returncode == 0, result.stderr
    for name in names:
        sample_to(sampler(), Path("one", name), **JOB)
    assert contents("two") == contents("one")


@pytest.mark.parametrize("finished", [False, True])
@pytest.mark.parametrize("name", STREAMED)
def test_other_settings_or_weights_are_refused_by_name(name, finished):
    sample_to(sampler(), name, **JOB) if finished else interrupt(name)
    before, other = contents("."), SmallNet()
    other.mix.bias.data[0] += 1e-3
    for changed, job, message in [
        (sampler(steps=3), {}, "steps 2, not 3"),
        (sampler(), {"seed": 1}, "seed 0, not 1"),
        (sampler(other), {}, "made with model '"),
    ]:
        with pytest.raises(ValueError, match=message):
            sample_to(changed, name, **JOB | job)
    assert contents(".") == before


def test_weights_inside_a_function_are_told_apart():
    net = SmallNet()
    sample_to(sampler(lambda x, t: net(x, t)), "folder", 2)
    net.mix.bias.data += 0.1
    with pytest.raises(ValueError, match="made with model"):
        sample_to(sampler(lambda x, t: net(x, t)), "folder", 2)


def test_overwriting_keeps_the_old_file_until_the_new_is_whole():
    np.savez("a.npz", mine=1)
    interrupt("a.npz", overwrite=True, seed=5)
    interrupt("a.npz", overwrite=True)
    assert np.load("a.npz")["mine"] == 1
    assert sample_to(sampler(), "a.npz", **JOB, overwrite=True).drawn == 5
    assert np.array_equal(np.load("a.npz")["images"], to_arrays(sampler().sample(**JOB)))


@pytest.mark.parametrize(
    ("theirs", "out"),
    [
        ("a/000000.png", "a"),
        ("a.npz", "a.npz"),
        ("a.npz.json", "a.npz"),
        ("a.npz.parts/b", "a.npz"),
    ],
)
def test_other_peoples_files_are_never_touched(theirs, out):
    Path(theirs).parent.mkdir(exist_ok=True)
    Path(theirs).write_text("mine")
    before = sorted(Path().rglob("*"))
    with pytest.raises(FileExistsError):
        sample_to(sampler(), out, **JOB)
    assert sorted(Path().rglob("*")) == before and Path(theirs).read_text() == "mine"


def test_two_jobs_cannot_share_a_folder():
    with locked(Path("folder")), pytest.raises(OSError, match="another process"):
        sample_to(sampler(), "folder", **JOB)


def test_an_archive_is_never_held_in_memory():
    large = sampler(shape=(3, 64, 64), steps=1)
    sample_to(large, "warm.npz", 1)
    tracemalloc.start()  # sees NumPy's arrays
    sample_to(large, "a.npz", 512, batch_size=8)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < Path("a.npz").stat().st_size / 5


def test_divergence_is_an_error_and_leaves_the_old_file():
    Path("a.npz").write_text("old")
    with pytest.raises(ValueError, match="diverged"):
        sample_to(sampler(lambda x, t: SmallNet()(x, t) * torch.nan), "a.npz", 2, overwrite=True)
    assert Path("a.npz").read_text() == "old"


@pytest.mark.parametrize(
    ("name", "shape", "job", "message"),
    [
        ("a.txt", (3, 8, 8), {}, "must end in"),
        ("a.png", (4, 8, 8), {}, "not pictures"),
        ("a.png", (3, 32, 32), {"num": 10**6}, "write to a folder"),
        ("a", (3, 8, 8), {"label": "cat"}, "class-conditional"),
        ("a", (3, 8, 8), {"guidance": 2.0}, "class-conditional"),
    ],
)
def test_a_bad_job_is_refused_before_sampling(name, shape, job, message):
    with pytest.raises(ValueError, match=message):
        sample_to(sampler(shape=shape), name, **JOB | job)
    assert not Path(name).exists()
