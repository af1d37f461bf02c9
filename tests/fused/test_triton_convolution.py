"""The Triton convolution, and how a kernel is chosen for a layer."""

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("triton")

from dualkern.backends import FallbackWarning
from dualkern.backends.layers import Filter, Window
from dualkern.backends.triton import conv, pack, tilings
from dualkern.models.fused import FusedUnet
from dualkern.models.fused import unet as whole_unet
from dualkern.models.fused.gpu_engine import GpuEngine
from dualkern.ops import conv_choice
from dualkern.ops.conv_choice import ConvShape
from tests.fused.networks import error, unet

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
pytestmark = [pytest.mark.gpu] if ON_GPU else []  # without one, the interpreter runs the kernels
# The interpreter's bfloat16 arithmetic is wrong.
DTYPES = [torch.float32, torch.float16, *[torch.bfloat16] * ON_GPU]


def shape_of(image, outputs, size=3, shortcuts=(), residual=False, dtype=torch.float16, **window):
    return ConvShape(image, outputs, size, Window(**window), shortcuts, residual, dtype)


SHAPES = {
    "residual": shape_of((2, 16, 5, 6), 24, residual=True),
    "two_shortcuts": shape_of((1, 24, 4, 4), 8, shortcuts=(16, 8)),
    "upsample": shape_of((3, 16, 3, 2), 16, upsample=True),
    "one_by_one": shape_of((2, 40, 4, 4), 72, 1),
    "stride": shape_of((2, 8, 6, 7), 16, stride=2),
    "stride_padded_after": shape_of((2, 8, 6, 6), 16, stride=2, pad_before=False),
    "odd_channels": shape_of((2, 3, 1, 9), 7, shortcuts=(5,)),
    "small_map": shape_of((1, 256, 2, 2), 64),
}


def tolerance(dtype):
    return 2 * torch.finfo(torch.float16 if dtype is torch.float32 else dtype).eps


def check(call, in_torch, tiling):
    call.out.fill_(torch.nan)
    conv.run(call, tiling)
    wanted = in_torch()
    assert (call.out - wanted).abs().max() <= tolerance(wanted.dtype) * wanted.abs().max(), tiling
    assert not call.arrivals.any()


@pytest.mark.parametrize("name", SHAPES)
def test_every_tiling_that_would_be_tried(name):
    call, in_torch = conv_choice.example(SHAPES[name], DEVICE)
    for tiling in tilings.candidates(call):
        check(call, in_torch, tiling)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tma", [False, True])
@pytest.mark.parametrize("name", ["residual", "two_shortcuts", "upsample"])
def test_a_split_sum_is_right_and_repeats(name, tma, dtype):
    call, in_torch = conv_choice.example(SHAPES[name]._replace(dtype=dtype), DEVICE)
    tiling, runs = conv.Tiling(32, 16, 16, 3, 4, 3, tma), []
    for _ in range(20 if ON_GPU else 1):
        check(call, in_torch, tiling)
        runs.append(call.out.clone())
    assert all(torch.equal(run, runs[0]) for run in runs)


def test_packing_follows_the_weights_in_any_layout():
    weights = [torch.randn(4, 5, 3, 3, device=DEVICE) for _ in range(2)]
    weights[1] = weights[1].to(torch.float16, memory_format=torch.channels_last)
    bias = torch.randn(8, device=DEVICE)[::2]
    packed = pack.packed([Filter(weights[0]), Filter(weights[1], bias)], None, False, torch.float16)
    refill = pack.Packer([packed])
    for tensor in (*weights, bias):
        tensor.mul_(2)
    refill()
    assert torch.equal(packed.weight, torch.cat(weights).permute(0, 2, 3, 1).flatten(1).half())
    assert torch.equal(packed.bias.sum(0), F.pad(bias, (4, 0)))


def test_float32_weights_are_rounded_to_tf32():
    values = torch.tensor([[1 + 3 * 2**-12, -1 - 2**-12, torch.inf, torch.nan]], device=DEVICE)
    packed = pack.packed([Filter(values)], None, False, torch.float32)
    pack.Packer([packed])()
    assert packed.weight[0, :3].tolist() == [1 + 2**-10, -1, torch.inf]
    assert packed.weight[0, 3].isnan()


@pytest.fixture
def planted(monkeypatch, tmp_path):
    """Stands in for the candidates: each is known by its stages, and has a time or a fault."""
    plan, run, latest = {}, conv.run, [None]

    def run_planted(call, tiling):
        latest[0] = outcome = plan[tiling.stages]
        if isinstance(outcome, Exception):
            raise outcome
        run(call, tiling._replace(stages=2))
        if outcome == "wrong corner":
            call.out[0, 0, 0, 0] += 0.5
        elif outcome == "unwritten":
            call.out[-1, -1, -1, -1] = torch.nan

    def candidates(call):
        return [conv.Tiling(64, 32, 32, 1, 4, stages, False) for stages in plan]

    def clock(call, device):
        latest[0] = 10.0  # torch's time
        call()
        return latest[0]

    monkeypatch.setattr(conv, "run", run_planted)
    monkeypatch.setattr(tilings, "candidates", candidates)
    monkeypatch.setattr(conv_choice, "microseconds_in_a_graph", clock)
    key = conv_choice._key
    monkeypatch.setattr(conv_choice, "_key", lambda shape, device: key((shape, tmp_path), device))
    monkeypatch.setattr(conv_choice, "_source_of_the_kernels", lambda: tmp_path.stat().st_ctime_ns)
    conv_choice.choose.cache_clear()
    yield plan
    conv_choice.choose.cache_clear()


def test_the_fastest_right_kernel_is_chosen_and_remembered(planted):
    planted |= {1: 9.0, 2: "wrong corner", 3: 5.0, 4: RuntimeError("ptxas"), 5: "unwritten", 6: 7.0}
    before = torch.get_rng_state()
    with pytest.warns(FallbackWarning) as caught:
        assert conv_choice.choose(SHAPES["residual"], DEVICE).stages == 3
    faults = [str(w.message).rpartition("): ")[2] for w in caught if w.category is FallbackWarning]
    assert [fault[:13] for fault in faults] == ["its result is", "RuntimeError:", "its result is"]
    assert torch.equal(torch.get_rng_state(), before)

    planted[1] = 1.0
    conv_choice.choose.cache_clear()  # as in a new process
    assert conv_choice.choose(SHAPES["residual"], DEVICE).stages == 3
    del planted[2], planted[4], planted[5]
    assert conv_choice.choose(SHAPES["upsample"], DEVICE).stages == 1


def test_torch_is_kept_where_it_is_faster(planted):
    planted[1] = 11.0
    for _ in range(2):
        assert conv_choice.choose(SHAPES["residual"], DEVICE) is None
        conv_choice.choose.cache_clear()


@pytest.mark.parametrize("microseconds", [1.0, 99.0], ids=["ours", "torch's"])
def test_a_whole_network_on_either_choice(microseconds, planted, monkeypatch):
    planted[1] = microseconds
    engine = GpuEngine(torch.float16, DEVICE)
    monkeypatch.setattr(whole_unet, "inference_engine", lambda *_: engine)
    network, x = (
        unet("ddpm", block_out_channels=(8, 8), norm_num_groups=1).to(DEVICE),
        torch.randn(1, 3, 4, 4, device=DEVICE),
    )
    t = torch.tensor([40], device=DEVICE)
    for _ in range(2):
        with torch.no_grad():
            with torch.autocast(DEVICE.type, torch.float16):
                fused = FusedUnet(network, [40])
                fused.begin()
                found = fused(x, t)
            assert error(found, network(x, t).sample) < 3e-3
            for weight in network.parameters():
                weight.data.mul_(1.1)
    assert bool(engine._packs) == (microseconds == 1)
