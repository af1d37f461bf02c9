"""The GPU code, as far as it can be tested with no GPU."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from dualkern.backends import extension
from tests.without_gpu import emulation

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="CUDA and Triton need Linux")


def run(*arguments, environment):
    done = subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr[-5000:]
    return done.stdout


def test_cuda_kernels_on_the_host_under_address_sanitizer(tmp_path):
    options = f"--emulated-cuda={emulation.build(tmp_path)}", "-k", "emulated", "--capture=sys"
    printed = run(
        *("-m", "pytest", "-q", "tests/backends", "tests/sampling", *options),
        environment=emulation.sanitized_environment(),
    )
    assert " passed" in printed


@pytest.mark.parametrize("capability", ["80", "89", "90"])
@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
def test_triton_kernels_compile(capability):
    script = Path(__file__).with_name("compile_triton.py")
    paths = os.pathsep.join([str(Path.cwd()), *sys.path])
    environment = os.environ | {"PYTHONPATH": paths, "TRITON_INTERPRET": "0"}
    assert f"kernels for sm_{capability}" in run(script, capability, environment=environment)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.skipif(os.environ.get("DUALKERN_CUDA") == "0", reason="CUDA was turned off")
def test_the_build_has_the_cuda_kernels_and_says_what_stops_them():
    obstacle = extension().cuda.obstacle(0)
    assert obstacle == "" if torch.cuda.is_available() else obstacle.startswith("CUDA: ")


def test_no_kernel_is_autotuned():
    """That would rerun it on the caller's buffers, and synchronise."""
    sources = list(Path("dualkern/backends/triton").glob("*.py"))
    assert sources and not any("triton.autotune" in path.read_text() for path in sources)
