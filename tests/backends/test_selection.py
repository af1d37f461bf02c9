import subprocess
import sys
import threading

import pytest
import torch

import dualkern as dk
from dualkern import backends
from tests.helpers import SCHEDULE, random_images


def run_python(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_compiled_kernels_are_the_default():
    assert backends.default_backend(torch.device("cpu")) == "cpu"


def test_a_named_backend_never_falls_back():
    _, x, noise, _ = random_images()
    dk.q_sample(x, noise, 5, SCHEDULE)
    with dk.use_backend("cuda"), pytest.raises(RuntimeError, match="cuda backend is not available"):
        dk.q_sample(x, noise, 5, SCHEDULE)
    with dk.use_backend("cpu"), pytest.raises(RuntimeError, match="float64"):
        dk.q_sample(x.double(), noise.double(), 5, SCHEDULE)
    with pytest.raises(ValueError, match="backend must be one of"), dk.use_backend("fast"):
        pass


def test_backward_uses_the_backend_of_its_forward_on_any_thread(monkeypatch):
    out, x, noise, _ = random_images()
    with dk.use_backend("reference"):
        total = dk.dual_loss(out.requires_grad_(), x, noise, 5, dk.Schedule.linear()).total
    opened, open_backend = [], backends.open_backend
    monkeypatch.setattr(
        backends, "open_backend", lambda *a: opened.append(a[0]) or open_backend(*a)
    )
    thread = threading.Thread(target=total.backward)
    thread.start()
    thread.join()
    assert opened == ["reference"] and out.grad is not None


@pytest.mark.skipif(sys.version_info < (3, 15), reason="imports are lazy from Python 3.15")
def test_the_ops_import_neither_diffusers_nor_triton():
    printed = run_python(
        "import sys, dualkern as dk, dualkern.cli\n"
        "import torch; x = torch.ones(1, 1, 4); dk.q_sample(x, x, 1, dk.Schedule.linear())\n"
        "print('diffusers' in sys.modules, 'triton' in sys.modules)"
    )
    assert printed.split() == ["False"] * 2


def test_ops_work_without_the_extension_or_triton_and_doctor_says_why():
    printed = run_python(
        "import sys; sys.modules['dualkern._C'] = sys.modules['triton'] = None\n"
        "import torch, dualkern as dk; from dualkern.cli import main\n"
        "x = torch.ones(1, 1, 1); print(float(dk.q_sample(0 * x, x, 0, dk.Schedule.linear())))\n"
        "sys.exit(main(['doctor']))"
    )
    assert float(printed.split()[0]) == pytest.approx(0.01)
    assert "ok, the default on cpu" in printed
    assert "pip install -e ." in printed and "pip install triton" in printed
