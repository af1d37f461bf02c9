import pytest
import torch
import torch.nn.functional as F

import dualkern as dk
from tests.helpers import DTYPES, assert_all_near, assert_near, exact, leaves


def definition(x, groups, weight, bias, add, scale, shift):
    add, scale, shift = (v.view(*v.shape, *[1] * (x.ndim - 2)) for v in (add, scale, shift))
    return F.silu(F.group_norm((x + add).contiguous(), groups, weight, bias) * (1 + scale) + shift)


def ours(x, groups, weight, bias, add, scale, shift):
    return dk.group_norm_silu(x, groups, weight, bias, add=add, scale=scale, shift=shift)


def operands(shape, device="cpu", dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    shapes = (shape[1:2],) * 2 + (shape[:2],) * 3
    x = torch.randn(shape, generator=generator).to(device, dtype)
    return [x, *(torch.randn(s, generator=generator).to(device) for s in shapes)]


def with_gradients(function, groups, x, *vectors):
    out = function(x, groups, *vectors)
    upstream = (torch.arange(out.numel()) % 7 - 2).view(out.shape).to(out)
    return out, *torch.autograd.grad(out, (x, *vectors), upstream)


def check(tensors, groups):
    found = with_gradients(ours, groups, *leaves(tensors))
    wanted = with_gradients(definition, groups, *exact(tensors))
    assert found[0].dtype is tensors[0].dtype
    # Where a group is one channel, `add` cancels and its gradient is rounding alone.
    kept = [i for i in range(len(found)) if i != 4 or groups < tensors[0].shape[1]]
    assert_all_near([found[i] for i in kept], [wanted[i] for i in kept])
    return found[0]


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("shape", "groups"),
    [
        *[((2, 96, 7, 5), 8), ((2, 6, 7, 5), 1), ((2, 6, 7, 5), 6), ((3, 20, 1, 1), 2)],
        *[((1, 4, 70, 67), 2), ((2, 10, 33), 5), ((2, 6, 3, 4, 5), 3)],
    ],
)
def test_shapes(shape, groups, channels_last, device):
    x, *vectors = operands(shape, device)
    x = x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x
    out = check([x, *vectors], groups)
    assert out.stride() == x.stride() or shape[-1] == 1


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_dtypes(dtype, layout, device):
    x, *vectors = operands((2, 24, 5, 9), device, dtype)
    check([x.contiguous(memory_format=layout), *vectors], 4)


def test_any_strides(device):
    x, *vectors = operands((2, 16, 5, 12), device)
    check([x[:, 1:9, :, ::2], *(v[..., ::2] for v in vectors)], 2)
    check([x[:1].expand_as(x), *vectors[:2], *(v[:1] for v in vectors[2:])], 2)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_large_mean_does_not_swallow_a_small_variance(layout, device):
    x = (100 + 0.01 * operands((2, 32, 16, 16), device)[0]).contiguous(memory_format=layout)
    wanted = F.silu(F.group_norm(x.cpu().double().contiguous(), 4))
    # Float32 holds these values to 4e-6, which is 4e-4 of their spread.
    torch.testing.assert_close(dk.group_norm_silu(x, 4).cpu().double(), wanted, atol=2e-3, rtol=0)


def test_without_any_option(device):
    x = operands((2, 8, 4, 4), device)[0]
    assert_near(dk.group_norm_silu(x, 2), F.silu(F.group_norm(x.double(), 2)))
    assert dk.group_norm_silu(x[:0], 2).shape == (0, 8, 4, 4)


def test_not_a_number_stays_in_its_group(device):
    x = operands((2, 8, 4, 4), device)[0]
    x[0, 0, 0, 0] = torch.nan
    out = dk.group_norm_silu(x, 2)
    assert out[0, :4].isnan().all() and out.isnan().sum() == 64


@pytest.mark.gpu
def test_more_groups_than_a_grid_axis_holds():
    check(operands((2048, 64, 2, 2), "cuda"), 32)


def test_the_bits_do_not_depend_on_the_threads():
    tensors, threads = operands((3, 32, 40, 40)), torch.get_num_threads()
    runs = []
    for count in (1, 2, 3, threads):
        torch.set_num_threads(count)
        runs.append(with_gradients(ours, 4, *leaves(tensors)))
    assert all(all(map(torch.equal, run, runs[0])) for run in runs)


def test_first_and_second_derivatives():
    def call(x, *vectors):
        return ours(x, 2, *vectors)

    tensors = exact(operands((2, 4, 3, 2)))
    assert torch.autograd.gradcheck(call, tensors, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(call, tensors)


def test_opcheck():
    x, gain, bias, add, *_ = leaves(operands((2, 8, 3, 5)))
    arguments = (x, None, add, gain, bias, 2, 1e-5, True)
    assert set(torch.library.opcheck(torch.ops.dualkern.group_norm, arguments).values()) == {
        "SUCCESS"
    }


def test_compile_and_vmap():
    tensors = operands((2, 8, 3, 5))
    wanted = with_gradients(ours, 2, *leaves(tensors))
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert_all_near(with_gradients(compiled, 2, *leaves(tensors)), wanted)
    mapped = torch.vmap(lambda x: ours(x, 2, *tensors[1:]))(tensors[0][None])
    assert_near(mapped[0], wanted[0])


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"num_groups": 3}, "num_groups must divide x's 8 channels"),
        ({"num_groups": 0}, "num_groups"),
        ({"weight": torch.ones(4)}, "weight"),
        ({"scale": torch.ones(3, 8)}, "scale"),
        ({"add": 1.0}, "add"),
        ({"eps": -1}, "eps"),
    ],
)
def test_errors_name_the_argument(keywords, message):
    with pytest.raises((ValueError, TypeError), match=message):
        dk.group_norm_silu(torch.zeros(2, 8, 3, 3), **{"num_groups": 2} | keywords)


@pytest.mark.parametrize("channels", [32, 48])
def test_shapes_with_several_groups_in_a_program(channels, device):
    x, *vectors = operands((33, channels, 1, 3), device)
    check([x.contiguous(memory_format=torch.channels_last), *vectors], 8)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("mean", [0, 100])
def test_large_maps(mean, channels_last, device):
    """On a GPU, no one program can hold a group of these."""
    x, *vectors = operands((2, 12, 90, 70), device)
    x = x.contiguous(memory_format=torch.channels_last) if channels_last else x
    if not mean:
        check([x, *vectors], 2)
    x = mean + 0.01 * x
    wanted = F.silu(F.group_norm(x.cpu().double().contiguous(), 2))
    torch.testing.assert_close(dk.group_norm_silu(x, 2).cpu().double(), wanted, atol=2e-3, rtol=0)
