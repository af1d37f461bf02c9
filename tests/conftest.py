"""Tests that take `device` run once for each backend that this machine has, with no fallback."""

import importlib.util
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:  # before anything imports Triton
    os.environ.setdefault("TRITON_INTERPRET", "1")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--emulated-cuda", help="a host build of the CUDA kernels, to test alone")
    parser.addoption("--require-gpu", action="store_true", help="fail where there is no GPU")


def pytest_configure(config):
    if config.getoption("--require-gpu") and not HAS_GPU:
        raise pytest.UsageError("--require-gpu: torch sees no GPU")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


def pytest_generate_tests(metafunc):
    if "device" not in metafunc.fixturenames:
        return
    from dualkern.backends import extension

    targets = ["emulated"]
    if not metafunc.config.getoption("--emulated-cuda"):
        targets = ["reference", *(f"cpu:{name}" for name in extension().cpu.instruction_sets())]
        if HAS_GPU:
            on_gpu = ("cuda", "triton", "reference:cuda")
            targets += [pytest.param(name, marks=pytest.mark.gpu) for name in on_gpu]
        elif importlib.util.find_spec("triton"):
            targets.append("triton")
    metafunc.parametrize("target", targets)


@pytest.fixture
def device(target, request, monkeypatch):
    """Puts a backend in force, and gives the device of the tensors that it takes."""
    from dualkern import backends

    name, _, variant = target.partition(":")
    if name == "emulated":
        from tests.without_gpu.emulation import emulated_backend

        prepare = emulated_backend(request.config.getoption("--emulated-cuda")).prepare
        served = {"cuda": prepare, "reference": backends.reference.prepare}
        monkeypatch.setattr(backends, "open_backend", lambda name, device: served[name])
        name = "cuda"
    cpu = backends.extension().cpu
    if name == "cpu":
        cpu.use_instruction_set(variant)
    with backends.use_backend(name):
        on_gpu = HAS_GPU and target in ("cuda", "triton", "reference:cuda")
        yield torch.device("cuda", 0) if on_gpu else torch.device("cpu")
    cpu.use_instruction_set(cpu.instruction_sets()[0])
