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
# `make test` installs the oldest supported Triton here.
OLDEST_TRITON = os.environ.get("DUALKERN_OLDEST_TRITON")


def run(*arguments, environment):
    done = subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr[-5000:]
    return done.stdout


def triton_environment(version, interpret):
    if version == "oldest" and not OLDEST_TRITON:
        pytest.skip("DUALKERN_OLDEST_TRITON is not set")
    if version == "installed" and not importlib.util.find_spec("triton"):
        pytest.skip("Triton is not installed")
    paths = [str(Path.cwd()), *([OLDEST_TRITON] if version == "oldest" else [])]
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths), "TRITON_INTERPRET": str(interpret)}


def test_cuda_kernels_on_the_host_under_address_sanitizer(tmp_path):
    options = f"--emulated-cuda={emulation.build(tmp_path)}", "-k", "emulated", "--capture=sys"
    printed = run(
        *("-m", "pytest", "-q", "tests/backends", "tests/sampling", *options),
        environment=emulation.sanitized_environment(),
    )
    assert " passed" in printed


@pytest.mark.parametrize("capability", ["80", "90"])
@pytest.mark.parametrize("version", ["installed", "oldest"])
def test_triton_kernels_compile(version, capability):
    script = Path(__file__).with_name("compile_triton.py")
    printed = run(script, capability, environment=triton_environment(version, interpret=0))
    assert f"kernels for sm_{capability}" in printed
    assert version == "installed" or printed.startswith("Triton 3.6")


@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton runs on the GPU itself")
def test_the_oldest_triton_in_its_interpreter():
    printed = run(
        *("-m", "pytest", "-q", "tests/backends", "tests/sampling", "-k", "triton and not doctor"),
        environment=triton_environment("oldest", interpret=1),
    )
    assert " passed" in printed


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.skipif(os.environ.get("DUALKERN_CUDA") == "0", reason="CUDA was turned off")
def test_the_build_has_the_cuda_kernels_and_says_what_stops_them():
    obstacle = extension().cuda.obstacle(0)
    assert obstacle == "" if torch.cuda.is_available() else obstacle.startswith("CUDA: ")


def test_no_kernel_is_autotuned():
    """That would rerun it on the caller's buffers, and synchronise."""
    sources = list(Path("dualkern/backends/triton").glob("*.py"))
    assert sources and not any("triton.autotune" in path.read_text() for path in sources)
