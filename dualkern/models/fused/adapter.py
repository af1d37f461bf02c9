"""A small head that gives a frozen ε or v U-Net the two outputs that it lacks: x̂ and the gate."""

import copy
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...backends.norm import Norm
from ...backends.reference import working_dtype
from ...coefficients import SIGNAL, SPREAD
from ...ops.conv import channels_last
from ...ops.norm import normalize
from ...schedule import Schedule
from ..denoiser import Denoiser
from ..placement import HOOK_ATTRIBUTES
from .blocks import filter_of, norm_of
from .engines import Engine, engine_for
from .ordinary import is_conv

WIDTH, TIME_BUMPS, EPS = 32, 16, 1e-5


class Taps(NamedTuple):
    """A U-Net's output, what the adapter reads of it, and what the adapter makes of that."""

    out: Tensor
    fine: Tensor  # the last block's output
    coarse: Tensor  # the last upsampler's input
    added: Tensor  # x̂'s own part, then the gate's logit


def last_upsampler(unet: Any) -> Any:
    upsamplers = [
        block for level in unet.up_blocks for block in getattr(level, "upsamplers", None) or ()
    ]
    if not upsamplers:
        raise ValueError("only a U-Net that has an upsampler can be upgraded; this one has none")
    return upsamplers[-1]


class Adapter(nn.Module):
    def __init__(self, fine: int, coarse: int, channels: int) -> None:
        super().__init__()
        self.from_fine = nn.Conv2d(fine, WIDTH, 1)
        self.from_coarse = nn.Conv2d(coarse, WIDTH, 1, bias=False)
        self.middle = nn.Conv2d(WIDTH, WIDTH, 3, padding=1)
        self.last = nn.Conv2d(WIDTH, channels + 1, 3, padding=1)
        # Gains and biases of the two norms, and a bias of the result.
        self._term_sizes = [WIDTH] * 4 + [channels + 1]
        self.terms = nn.Parameter(torch.zeros(TIME_BUMPS, sum(self._term_sizes)))
        nn.init.zeros_(self.last.weight)
        self.to(memory_format=torch.channels_last)

    def time_terms(self, time: Tensor) -> Tensor:
        """`time` runs from 0 to 1. Steps crowd near 0, so the bumps do too."""
        centres = torch.arange(TIME_BUMPS, device=time.device)
        bumps = (-(time.sqrt()[:, None] * (TIME_BUMPS - 1) - centres).square() / 2).exp()
        terms = list((bumps[:, :, None] * self.terms).sum(1).split(self._term_sizes, 1))
        terms[0], terms[2] = 1 + terms[0], 1 + terms[2]
        return torch.cat(terms, 1)

    def forward(
        self,
        engine: Engine,
        fine: Tensor,
        coarse: Tensor,
        terms: Tensor,  # rows of `time_terms`, or the times themselves
        norms: Sequence[Norm | None] = (None, None),  # of the two inputs, unless they are done
    ) -> Tensor:
        terms = self.time_terms(terms) if terms.ndim == 1 else terms
        *modulation, shift = terms.split(self._term_sizes, 1)
        first, second = (
            Norm(None, gain, bias, 1, EPS, True) for gain, bias in (modulation[:2], modulation[2:])
        )
        coarse = _convolve(engine, self.from_coarse, coarse, norms[1])
        enlarged = engine.apply(partial(F.interpolate, scale_factor=2.0), coarse)
        hidden = _convolve(engine, self.from_fine, fine, norms[0], residual=enlarged)
        hidden = _convolve(engine, self.middle, hidden, first, residual=hidden)
        last = _convolve(engine, self.last, hidden, second)
        return engine.apply(torch.add, last, shift[:, :, None, None])


def _convolve(
    engine: Engine, layer: nn.Module, x: Tensor, norm: Norm | None, residual: Tensor | None = None
) -> Tensor:
    if is_conv(layer) or is_conv(layer, 1, pad=0):
        return engine.conv([x], [filter_of(layer)], norm, residual=residual)
    out = engine.apply(lambda x: layer(x if norm is None else normalize([x], norm)), x)
    return out if residual is None else engine.apply(torch.add, out, residual)


class Upgraded(nn.Module):
    """A U-Net and its adapter. `prediction` is the U-Net's own."""

    def __init__(self, unet: Any, schedule: Schedule, prediction: str) -> None:
        super().__init__()
        self.unet, self.schedule, self.prediction = unet, schedule, prediction
        self.base: dict[str, Any] | None = None  # the U-Net's source and digest, if it has a home
        self.record: dict[str, Any] | None = None  # how the adapter was fitted
        self.adapter = Adapter(
            unet.conv_out.in_channels, last_upsampler(unet).out_channels, unet.config.in_channels
        )

    def forward(
        self,
        x_t: Tensor,
        t: Tensor,
        class_labels: Tensor | None = None,
        adapter: Adapter | None = None,  # in place of its own
    ) -> Tensor:
        """Through diffusers' own forward. FusedUnet has a faster way.

        Weights are read only inside their module's call, since they may be offloaded otherwise.
        """
        seen: list[Tensor] = []

        def keep(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            seen.append(inputs[0])

        with (
            last_upsampler(self.unet).register_forward_pre_hook(keep),
            self.unet.conv_out.register_forward_pre_hook(keep),
        ):
            out = self.unet(x_t, t, class_labels).sample
        coarse, fine = map(channels_last, seen)
        time, norms = t / len(self.schedule), (None, self.norms()[1])
        added = (adapter or self.adapter)(engine_for(fine), fine, coarse, time, norms)
        return self.heads(x_t, t, out, added)

    def time_terms(self, t: Tensor) -> Tensor:
        return self.adapter.time_terms(t / len(self.schedule))

    def norms(self) -> tuple[Norm, Norm]:
        last = self.unet.conv_norm_out
        return norm_of(last), Norm(None, None, None, last.num_groups, EPS, False)

    def heads(self, x_t: Tensor, t: Tensor, out: Tensor, added: Tensor) -> Tensor:
        """x̂ = ᾱ·(the U-Net's estimate of x0) + √(1−ᾱ)·(the adapter's part).

        So the adapter need not learn what the U-Net knows at low noise, and nothing divides by √ᾱ.
        """
        levels = self.schedule.levels_on(x_t.device)[t + 1].to(working_dtype(x_t))
        signal, spread = (levels[:, column].view(-1, 1, 1, 1) for column in (SIGNAL, SPREAD))
        out, variance = out.tensor_split([x_t.shape[1]], 1)  # most U-Nets learn no variance
        eps = out if self.prediction == "epsilon" else spread * x_t + signal * out
        x0 = signal * (x_t - spread * eps) + spread * added[:, :-1]
        return torch.cat([head.to(x0.dtype) for head in (x0, eps, added[:, -1:], variance)], 1)


def check_upgraded(model: Denoiser) -> None:
    if not isinstance(model.net, Upgraded):
        raise ValueError(
            "the table has an adapter of its own, so it needs the upgraded network as it was "
            "loaded; choose another solver"
        )


def with_adapter(model: Denoiser, weights: Mapping[str, Tensor]) -> Denoiser:
    """A twin of an upgraded model, which shares all but a new adapter with these weights."""
    check_upgraded(model)
    net: Any = copy.copy(model.net)
    twin, like = copy.copy(model), model.first_weight()
    assert like is not None
    adapter = _without_library_hooks(net.adapter).to_empty(device=like.device).to(like.dtype)
    adapter.load_state_dict(weights)
    net._modules = net._modules | {"adapter": adapter}
    twin._modules = twin._modules | {"net": net}
    return twin


def _without_library_hooks(module: nn.Module) -> Any:
    """A deep copy. Those hooks would put the original's weights back into it."""
    twin, layers = copy.copy(module), {}
    if not HOOK_ATTRIBUTES.isdisjoint(vars(twin)):
        for name in (*HOOK_ATTRIBUTES, "forward", "_old_forward"):
            vars(twin).pop(name, None)
    for layer in module.children():
        layers[id(layer)] = _without_library_hooks(layer)
    # Methods that were patched on to the original are bound to the copy.
    vars(twin).update(copy.deepcopy(vars(twin), {id(module): twin, **layers}))
    return twin
