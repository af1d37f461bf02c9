import math

import torch

import dualkern as dk

SCHEDULE = dk.Schedule.linear()
THREE_TO_ONE = math.log(3)
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def random_images(shape=(2, 3, 4, 8), device="cpu", dtype=torch.float32, seed=0):
    """A packed output and three images."""
    generator = torch.Generator().manual_seed(seed)
    batch, channels, *spatial = shape
    counts = (2 * channels + 1, channels, channels, channels)
    return [torch.randn(batch, c, *spatial, generator=generator).to(device, dtype) for c in counts]


def leaves(tensors):
    return [x.detach().requires_grad_() for x in tensors]


def exact(tensors):
    return leaves([x.cpu().double() for x in tensors])


def assert_near(found, wanted):
    """Within float32 arithmetic at the result's scale, and one unit in its last stored place."""
    assert found.shape == wanted.shape
    info, wanted = torch.finfo(found.dtype), wanted.detach().cpu().double()
    scale = float(wanted.abs().max()) if wanted.numel() else 0.0
    if scale > info.max:
        wanted = wanted.to(found.dtype).double()  # float16 overflows
    atol = 4e-6 * scale + info.tiny * info.eps
    torch.testing.assert_close(found.detach().cpu().double(), wanted, rtol=info.eps, atol=atol)


def assert_all_near(found, wanted):
    for x, y in zip(found, wanted, strict=True):
        assert_near(x, y)


def every_kernel(out, x, noise, z, **options):
    """The results and gradients of all the kernels on these tensors, as they lie in memory."""
    heads = leaves(out) if isinstance(out, dk.Heads) else leaves([out])
    out = dk.Heads(*heads) if len(heads) == 3 else heads[0]
    x, noise, z = leaves([x, noise, z])
    t = (torch.arange(len(x), device=x.device) * 377 + 300) % 700
    dual = dk.dual_step(out, x, t, t // 2, SCHEDULE, 0.5, z, 50.0, **options)
    single = dk.ddim_step(noise, x, t, t // 2, SCHEDULE, "v_prediction", 0.5, z, **options)
    x_prev, loss = dk.dual_step_loss(out, x, noise, t, t // 2, SCHEDULE, 0.5, z, **options)
    alone = dk.dual_loss(out, x, noise, t, SCHEDULE, reduction="none", **options)
    upstream = z.detach()
    return [
        *(dual, single, x_prev, *loss, *alone),
        *torch.autograd.grad(dual, (*heads, x, z), upstream),
        *torch.autograd.grad(single, (noise, x, z), upstream),
        *torch.autograd.grad((x_prev, loss.total), (*heads, x, noise, z), (upstream, None)),
        *torch.autograd.grad(alone.total.sum(), heads),
    ]


def in_float64(function, tensors, **options):
    with dk.use_backend("reference"):
        return function(*exact(tensors), **options)


def one_pixel(device, gate=THREE_TO_ONE):
    return torch.tensor([0.5, -0.25, gate], device=device).view(1, 3, 1, 1)


def full(value, device, shape=(1, 1, 1, 1), dtype=torch.float32):
    return torch.full(shape, value, device=device, dtype=dtype)


class SmallNet(torch.nn.Module):
    """Depends on x, t and its conditioning, and treats every image alone."""

    def __init__(self, outputs=7):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            self.mix = torch.nn.Conv2d(3, outputs, 1)

    def forward(self, x, t, label=None):
        shift = t / 1000 if label is None else t / 1000 + label
        # Written out, so that a GPU cannot choose TF32.
        mixed = (x[:, None] * self.mix.weight.to(x.dtype)).sum(2) + self.mix.bias.view(-1, 1, 1)
        return (mixed + shift.view(-1, 1, 1, 1).to(x.dtype)).tanh()
