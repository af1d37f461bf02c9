"""The C++ convolutions and attention, against float64."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from dualkern.backends.layers import Filter, Window
from dualkern.models.fused.engines import CpuEngine, Engine
from dualkern.ops.conv import channels_last, convolve_in_torch, convolve_natively
from tests.fused.networks import error
from tests.helpers import exact, leaves

WINDOWS = [Window(), Window(upsample=True), Window(2), Window(2, pad_before=False)]
CHANNELS = st.sampled_from([1, 3, 16, 17, 64, 70, 130])


@pytest.fixture
def _cpp(device, target):
    if not target.startswith("cpu"):
        pytest.skip("these layers exist in C++ only")
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.mark.usefixtures("_cpp")
@given(
    st.tuples(st.integers(1, 3), CHANNELS, st.integers(2, 21), st.integers(2, 45)),
    CHANNELS,
    st.sampled_from([(3, window) for window in WINDOWS] + [(1, Window())]),
    st.sampled_from([torch.contiguous_format, torch.channels_last]),
    st.integers(1, 3),
)
def test_convolution_and_its_gradients(shape, outputs, kind, layout, threads):
    torch.manual_seed(0)
    torch.set_num_threads(threads)
    (size, window), x = kind, torch.randn(shape)
    weight = torch.randn(outputs, shape[1], size, size).to(memory_format=layout)
    residual, upstream = torch.randn(2, shape[0], outputs, *window.output_size(x, size))
    upstream += 1  # or the gradient of a lone bias, their sum, could cancel to rounding
    tensors = x, weight, torch.randn(outputs), residual

    def run(convolve, x, weight, bias, residual):
        parts = x.tensor_split(2, 1) if size == 1 and shape[1] > 1 else [x]
        out = convolve(parts, Filter(weight, bias), window, residual, 0.5)
        return out, *torch.autograd.grad(out, (x, weight, bias, residual), upstream.to(out))

    found, wanted = (
        run(convolve_natively, *leaves(tensors)),
        run(convolve_in_torch, *exact(tensors)),
    )
    assert max(map(error, found, wanted)) < 1e-5


def test_the_twin_is_a_convolution():
    x, weight = torch.randn(1, 2, 6, 6), torch.randn(3, 2, 3, 3)
    found = convolve_in_torch([x], Filter(weight), Window(2, False), None, 1.0)
    torch.testing.assert_close(found, F.conv2d(F.pad(x, (0, 1, 0, 1)), weight, stride=2))


@pytest.mark.usefixtures("_cpp")
@given(st.integers(1, 150), st.integers(1, 150), st.integers(1, 3), CHANNELS, st.booleans())
def test_attention(queries, keys, heads, size, sharp):
    torch.manual_seed(0)
    width = heads * size
    query = channels_last(torch.randn(2, width, queries, 1) * (30 if sharp else 1))
    others = channels_last(torch.randn(2, 2 * width, keys, 1))
    found = CpuEngine().attend(query, others, heads, width)
    assert error(found, Engine().attend(query.double(), others.double(), heads, width)) < 1e-5
