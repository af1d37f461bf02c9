"""What only a new process shows: imports, OpenMP's limits, and the exit."""

import sys

import pytest
import torch

import dualkern as dk
from tests.helpers import SCHEDULE
from tests.processes import python

GRADIENT = """
import torch
from dualkern.training.process import claim_threads
torch.set_num_threads(8)
claim_threads()
x, conv = torch.ones(16, 16, 16, 16), torch.nn.Conv2d(16, 16, 3)
conv(x).sum().backward()
print(torch.get_num_threads(), *conv.weight.grad.unique().tolist())
"""


def test_sample_leaves_nothing_on_stderr(tmp_path):
    done = python("-m", "dualkern", "sample", "--num", 1, "--out", tmp_path / "a.png")
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.skipif(sys.version_info < (3, 15), reason="imports are lazy from Python 3.15")
def test_help_does_not_import_torch(tmp_path):
    (script := tmp_path / "dualkern").write_text("from dualkern.cli import main\nmain()")
    for program in (["-m", "dualkern"], [script]):
        done = python("-X", "importtime", *program, "sample", "--help")
        imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
        assert "--steps" in done.stdout and "argparse" in imported and "torch" not in imported


def test_importing_the_package_is_enough_to_load_an_export(tmp_path):
    class Noising(torch.nn.Module):
        def forward(self, x, t):
            return dk.group_norm_silu(dk.q_sample(x, x, t, SCHEDULE), 1)

    inputs = torch.arange(8.0).view(1, 2, 2, 2), torch.tensor([500])
    torch.export.save(torch.export.export(Noising(), inputs), path := tmp_path / "model.pt2")
    program = f"""
import dualkern, torch
exported = torch.export.load({str(path)!r})
print(float(exported.module()(*exported.example_inputs[0]).sum()))
"""
    assert float(python("-c", program).stdout) == pytest.approx(float(Noising()(*inputs).sum()))


def test_gradients_are_right_when_openmp_would_hold_threads_back():
    done = python("-c", GRADIENT, OMP_THREAD_LIMIT="2", OMP_DYNAMIC="true")
    assert done.stdout.split() == ["2", f"{16 * 14 * 14}.0"]
