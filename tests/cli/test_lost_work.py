"""A command that is killed can be repeated, and of two that want one name, neither loses work."""

import os
import shutil
from pathlib import Path

import pytest
from tqdm import tqdm

import dualkern as dk
from dualkern.cli import main
from dualkern.storage import is_unused, new_folder
from tests.fitting.test_tune import gaussian_model
from tests.models.test_released_files import STORED
from tests.processes import contents

TUNE = "tune model --steps 2 --num 8 --trials 1 --rounds 0 --device cpu --out out"
UPGRADE = "upgrade model --num 2 --device cpu --out out"
INSPECT = "inspect model --num 1 --steps 2 --device cpu --out out"
SAMPLE = "sample model --num 2 --steps 2 --device cpu"
BOUND = "eval model --data data.npz --bound --bound-steps 4 --device cpu --json scores.json"


@pytest.fixture(autouse=True)
def beside_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(STORED / "tuned", "model")


def left_by_kills(work, monkeypatch):
    """Copies of out/ from before each rename, which is what a kill at that moment would leave."""
    copies = []

    def copying(rename):
        def call(*arguments):
            copies.append(shutil.copytree("out", Path(f"killed-{len(copies)}")))
            return rename(*arguments)

        return call

    with monkeypatch.context() as patch:
        for name in ("rename", "replace"):
            patch.setattr(os, name, copying(getattr(os, name)))
        work()
    return copies


@pytest.mark.parametrize("command", [TUNE, UPGRADE], ids=["tune", "upgrade"])
def test_a_command_killed_while_saving_can_be_repeated(command, monkeypatch):
    killed = left_by_kills(lambda: main(command.split()), monkeypatch)
    assert len(killed) >= 5 and all(map(is_unused, killed))
    with pytest.raises(ValueError, match="only partly saved"):
        dk.load(killed[-1])
    for folder in (killed[0], killed[-1]):
        assert main([*command.split(), "--out", str(folder)]) == 0
        assert contents(folder) == contents("out")
        assert sorted(os.listdir(folder)) == sorted(os.listdir("out"))
    assert dk.load("out").shape == (1, 4, 4)


def test_tables_alone_can_be_saved_again_after_a_kill(monkeypatch):
    def tune(out):
        dk.tune(gaussian_model(), [1, 2], out, num=4, trials=1, rounds=0)

    for folder in left_by_kills(lambda: tune("out"), monkeypatch):
        tune(folder)
        assert contents(folder) == contents("out")


def test_a_model_that_was_saved_whole_is_never_undone(monkeypatch):
    with monkeypatch.context() as patch:  # as if killed just before clearing up
        patch.setattr("dualkern.storage.folders.clear_filling", lambda _: None)
        dk.save(dk.load("model"), "out")
    with pytest.raises(FileExistsError):
        dk.save(dk.load("model"), "out")
    assert main([*TUNE.split(), "--overwrite"]) == 0
    assert dk.load("out").tables.keys() == {2, 3}


def test_an_interrupt_between_two_moves_leaves_nothing(monkeypatch):
    def rename(source, target, real=os.rename):
        if Path(target) == Path("out/unet"):
            raise KeyboardInterrupt
        real(source, target)

    monkeypatch.setattr(os, "rename", rename)
    with pytest.raises(KeyboardInterrupt):
        dk.save(dk.load("model"), "out")
    assert os.listdir() == ["model"]


def test_tune_does_not_add_to_a_model_that_lacks_its_manifest():
    shutil.copytree("model", "out", ignore=shutil.ignore_patterns("dualkern.json"))
    assert main([*TUNE.split(), "--overwrite"]) == 1


def test_a_file_that_appears_meanwhile_is_kept():
    with pytest.raises(FileExistsError), new_folder(Path("out")) as draft:
        for folder, text in ((draft, "ours"), (Path("out"), "theirs")):
            (folder / "numbers.json").write_text(text)
    assert contents("out") == {"numbers.json": b"theirs"}


def overlapped(first, second, monkeypatch):
    """The exit codes of two commands, the second of which runs as the first shows its progress."""
    codes, start_bar = [], tqdm.__init__

    def start_second(*arguments, **options):
        monkeypatch.setattr(tqdm, "__init__", start_bar)
        codes.append(main(second.split()))
        start_bar(*arguments, **options)

    monkeypatch.setattr(tqdm, "__init__", start_second)
    return main(first.split()), *codes


def test_two_samples_without_a_name_get_one_each(monkeypatch):
    assert overlapped(SAMPLE, f"{SAMPLE} --seed 1", monkeypatch) == (0, 0)
    assert sorted(os.listdir()) == ["model", "samples-2.png", "samples.png"]
    assert Path("samples.png").read_bytes() != Path("samples-2.png").read_bytes()


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (TUNE, TUNE),
        (f"{TUNE} --out model --overwrite",) * 2,
        (UPGRADE, TUNE),
        (UPGRADE, INSPECT),
        (TUNE, f"{SAMPLE} --out out"),
        (f"{SAMPLE} --out a.png",) * 2,
        (f"{SAMPLE} --out a.npz --overwrite",) * 2,
        (BOUND, BOUND),
    ],
)
def test_the_second_writer_is_refused_at_once(first, second, monkeypatch, capsys):
    dk.sample_to(dk.Sampler(dk.load("model"), 2), "data.npz", 2)
    assert overlapped(first, second, monkeypatch) == (0, 1)
    assert "another process is writing" in capsys.readouterr().err
    assert not list(Path().rglob(".*"))
