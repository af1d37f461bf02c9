"""However the operands lie in memory, the result is that of dense ones."""

import pytest
import torch

import dualkern as dk
from tests.helpers import (
    DTYPES,
    SCHEDULE,
    assert_all_near,
    assert_near,
    every_kernel,
    in_float64,
    random_images,
)


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def within(x, pads, layout=torch.clone):
    """The same values, as a window on a larger tensor that is NaN elsewhere."""
    padded = layout(torch.nn.functional.pad(x, pads, value=torch.nan))
    for dim, before in enumerate(pads[::2], 1):
        padded = padded.narrow(-dim, before, x.shape[-dim])
    return padded


LAYOUTS = {
    "channels_last": channels_last,
    "channel_slice": lambda x: within(x, (0, 0, 0, 0, 1, 2)),
    "channels_last_slice": lambda x: within(x, (0, 0, 0, 0, 1, 2), channels_last),
    "crop": lambda x: within(x, (1, 2, 3, 1)),
    "channels_last_crop": lambda x: within(x, (1, 2, 3, 1), channels_last),
    "every_other": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "transposed": lambda x: x.mT.contiguous().mT,
    "batch_innermost": lambda x: x.movedim(0, -1).contiguous().movedim(-1, 0),
    "offset_by_one": lambda x: within(x.flatten(), (1, 0)).view(x.shape),
    "expanded_batch": lambda x: x[:1].expand(x.shape),
    "expanded_pixels": lambda x: x[..., :1, :1].expand(x.shape),
}


def check(tensors, **options):
    assert_all_near(every_kernel(*tensors, **options), in_float64(every_kernel, tensors, **options))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("which", [(0,), (1,), (2, 3), (0, 1, 2, 3)], ids=str)
def test_any_operand_in_any_layout(device, layout, which):
    tensors = random_images((2, 3, 3, 24), device)
    check([LAYOUTS[layout](x) if i in which else x for i, x in enumerate(tensors)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("channels", [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 33, 63, 64, 130])
def test_any_channel_count_interleaved(device, channels, dtype):
    check([channels_last(x) for x in random_images((2, channels, 3, 23), device, dtype)])


@pytest.mark.parametrize("layout", [torch.clone, channels_last])
@pytest.mark.parametrize(
    "shape",
    [(1, 1, 1, 1), (3, 5, 1, 1), (2, 3, 1), (1, 3, 2, 3, 4), (1, 2, 4200), (1, 3, 48, 48)],
    ids=str,
)
def test_small_and_odd_shapes(device, shape, layout):
    check([layout(x) for x in random_images(shape, device, seed=1)])


def test_many_blocks_and_tiles(device):
    check([channels_last(x) for x in random_images((3, 17, 15, 15), device)])
    check(random_images((140, 1, 2), device))


def test_more_channels_than_a_tile(device):
    check([channels_last(x) for x in random_images((1, 1100, 2), device)])


def test_three_spatial_dimensions_that_do_not_merge(device):
    check([within(x, (1, 1, 1, 0, 0, 1)) for x in random_images((2, 2, 3, 2, 9), device)])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dense_vectors(device, dtype):
    out, *images = random_images((2, 3, 8, 16), device, dtype)
    check([out, *images])
    check([out, *(x.float() for x in images)])


@pytest.mark.parametrize("layout", [torch.clone, channels_last])
def test_every_operand_in_its_own_dtype(device, layout):
    tensors = random_images((2, 3, 5, 8), device)
    tensors[3] = (tensors[3] * 8).round() / 8  # the upstream gradient, exact in every dtype
    dtypes = torch.float32, torch.bfloat16, torch.float16, torch.float16
    check([layout(x.to(dtype)) for x, dtype in zip(tensors, dtypes, strict=True)])


@pytest.mark.parametrize("layout", [torch.clone, channels_last])
def test_heads_equal_the_packed_output(device, layout):
    out, *images = map(layout, random_images(device=device))
    views = dk.Heads(*out.split([3, 3, 1], 1))
    wanted = in_float64(lambda *x: every_kernel(dk.Heads(*x[:3]), *x[3:]), [*views, *images])
    assert_all_near(every_kernel(views, *images), wanted)
    assert_all_near(every_kernel(dk.Heads(*(x.clone() for x in views)), *images), wanted)
    assert_near(every_kernel(out, *images)[0], wanted[0])


@pytest.mark.parametrize("features", [2, 24])
def test_sequences_with_channels_last(device, features):
    tensors = random_images((2, features, 19), device)
    found = every_kernel(*(x.mT.contiguous() for x in tensors), channel_dim=-1)
    assert_all_near([x.mT if x.ndim == 3 else x for x in found], in_float64(every_kernel, tensors))


def test_results_have_the_layout_of_x_t(device):
    out, x, noise, _ = random_images(device=device)
    for image in (x, channels_last(x)):
        for heads in (out, channels_last(out)):
            assert dk.dual_step(heads, image, 5, 4, SCHEDULE).stride() == image.stride()
        assert dk.q_sample(image, noise, 5, SCHEDULE).stride() == image.stride()


def test_timesteps_and_weights_with_strides(device):
    out, x, noise, _ = random_images(device=device)
    t, weights = torch.tensor([7, -9, 600, -9], device=device), torch.arange(1.0, 5).to(device)
    found = dk.dual_loss(out, x, noise, t[::2], SCHEDULE, (weights[::2], weights[3], 1))
    wanted = dk.dual_loss(out, x, noise, t[::2].int(), SCHEDULE, (weights[::2].clone(), 4, 1))
    assert_all_near(found, wanted)


def test_empty_batch(device):
    out, x, noise, _ = random_images((0, 3, 4, 4), device)
    t = torch.zeros(0, dtype=torch.int64, device=device)
    assert dk.dual_step(out, x, t, t - 1, SCHEDULE).shape == x.shape
    loss = dk.dual_loss(out.requires_grad_(), x, noise, t, SCHEDULE, reduction="none")
    assert torch.autograd.grad(loss.total.sum(), out)[0].shape == out.shape


def test_offsets_past_two_to_the_31(device, target):
    if target in ("triton", "emulated") and device.type == "cpu":
        pytest.skip("the interpreter and the sanitizer would touch all 4 GiB")
    out, x, _, _ = random_images((3, 3, 4, 8), device, torch.float16)
    memory = torch.empty(2**31 + 96, dtype=x.dtype, device=device)
    far_apart = memory.as_strided(x.shape, (2**30, 32, 8, 1)).copy_(x)
    assert torch.equal(dk.dual_x0(out, far_apart, 9, SCHEDULE), dk.dual_x0(out, x, 9, SCHEDULE))


def test_a_batch_past_65535(device, target):
    if target in ("triton", "emulated") and device.type == "cpu":
        pytest.skip("too many blocks to emulate")
    check(random_images((70_000, 1, 2), device))
