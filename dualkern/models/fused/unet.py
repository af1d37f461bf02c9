"""A UNet2DModel's whole inference forward, fused across its blocks."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from diffusers import UNet2DModel
from diffusers.models.attention_processor import Attention
from diffusers.models.downsampling import Downsample2D
from diffusers.models.resnet import ResnetBlock2D
from diffusers.models.unets import unet_2d_blocks as stock
from diffusers.models.upsampling import Upsample2D
from torch import Tensor, nn

from ...backends.reference import working_dtype
from ..unet import check_sides
from . import blocks
from .adapter import Taps, Upgraded, last_upsampler
from .engines import Engine, inference_engine, runs_natively
from .ordinary import is_conv, is_layer, is_ordinary, is_untouched, stock_class
from .tape import Tape

_DOWN = stock.DownBlock2D, stock.AttnDownBlock2D, stock.ResnetDownsampleBlock2D
_UP = stock.UpBlock2D, stock.AttnUpBlock2D, stock.ResnetUpsampleBlock2D

# A CPU takes a batch in turns of about this many pixels a thread. More would leave the cache;
# fewer would transform the weights more often.
PIXELS_A_THREAD = 8192


def _trunk(net: Any) -> Any:
    return net.unet if type(net) is Upgraded and is_untouched(net) else net


def can_fuse_whole(net: Any) -> bool:
    unet = _trunk(net)
    if type(unet) is not UNet2DModel or not all(map(is_untouched, unet.modules())):
        return False
    return (
        all(type(level) in _DOWN for level in unet.down_blocks)
        and all(type(level) in _UP and not getattr(level, "s1", None) for level in unet.up_blocks)
        and type(unet.mid_block) in (stock.UNetMidBlock2D, type(None))
        and all(is_ordinary(block) for block, _, _ in _route(unet))
        and unet.config.time_embedding_type != "fourier"
        and is_conv(unet.conv_in)
        and is_conv(unet.conv_out)
        and is_layer(unet.conv_norm_out, nn.GroupNorm)
        and is_layer(unet.conv_act, nn.SiLU)
    )


def check_size(net: Any, x: Tensor) -> None:
    unet = _trunk(net)
    if type(unet) is not UNet2DModel or not is_untouched(unet):
        return
    if x.ndim != 4 or x.shape[1] != unet.config.in_channels:
        raise ValueError(
            f"this U-Net takes images of shape (B, {unet.config.in_channels}, H, W); "
            f"got {tuple(x.shape)}"
        )
    check_sides(unet, *x.shape[2:])


def _route(unet: Any) -> Iterator[tuple[Any, bool, bool]]:
    """Each block in order, whether it takes a skip, and whether its output becomes one."""

    def layers(level: Any) -> Iterator[tuple[Any, Any]]:
        attentions = getattr(level, "attentions", [None] * len(level.resnets))
        return zip(level.resnets, attentions, strict=True)

    for level in unet.down_blocks:
        for resnet, attention in layers(level):
            yield resnet, False, attention is None
            if attention is not None:
                yield attention, False, True
        for block in level.downsamplers or ():
            yield block, False, True
    if (middle := unet.mid_block) is not None:
        yield middle.resnets[0], False, False
        for pair in zip(middle.attentions, middle.resnets[1:], strict=True):
            yield from ((block, False, False) for block in pair if block is not None)
    for level in unet.up_blocks:
        for resnet, attention in layers(level):
            yield resnet, True, False
            if attention is not None:
                yield attention, False, False
        for block in level.upsamplers or ():
            yield block, False, False


class FusedUnet(nn.Module):
    """Stands in for a U-Net along one list of timesteps. Call `begin` before each trajectory.

    The U-Net may be an upgraded one. Its weights' values may change, but anything else, such as a
    layer, an address, autocast or the backend, needs a new FusedUnet.
    """

    def __init__(self, net: Any, timesteps: Sequence[int], compiled: bool = False) -> None:
        super().__init__()
        self.net, unet = net, _trunk(net)
        weight = unet.conv_in.weight
        self._route = list(_route(unet))
        self._tapped = [] if unet is net else [last_upsampler(unet)]  # not a submodule
        self._resnets = [block for block, _, _ in self._route if isinstance(block, ResnetBlock2D)]
        self._widths = [block.time_emb_proj.out_features for block in self._resnets]
        self._widths += [net.adapter.terms.shape[1] for _ in self._tapped]
        self._centers = unet.config.center_input_sample
        self._embeds_labels_as_time = unet.config.class_embed_type == "timestep"

        self._timesteps = torch.tensor(list(timesteps), device=weight.device)
        self._rows = self._timesteps.new_zeros(timesteps[0] + 1)
        self._rows[self._timesteps] = torch.arange(len(timesteps), device=weight.device)
        self._terms = weight.new_empty(
            len(timesteps), sum(self._widths), dtype=working_dtype(weight)
        )

        self._native = runs_natively(weight)
        self._engine = Engine() if self._native else inference_engine(net, weight, compiled)
        self._buffers_for: tuple[torch.Size | None, list[Tensor]] = None, []
        self._tapes: dict[int, tuple[Tape, Tensor, Tensor, Taps]] = {}

    @property
    def unet(self) -> Any:
        return self.net.unet if self._tapped else self.net

    def begin(self) -> None:
        """Reads the weights as they are now, so that nothing derived from them goes stale."""
        self._tapes.clear()
        self._engine.refresh()
        if self.unet.class_embedding is None:  # in place, for a CUDA graph that reads them
            self._terms.copy_(self._time_terms(self._timesteps, None))

    def forward(self, x: Tensor, t: Tensor, class_labels: Tensor | None = None) -> Tensor:
        def finish(x: Tensor, t: Tensor, taps: Taps) -> Tensor:
            if self._tapped:
                return self.net.heads(x, t, taps.out, taps.added)
            return taps.out.clone() if self._native else taps.out  # a tape reuses its buffers

        results = [finish(*turn) for turn in self.turns(x, t, class_labels)]
        return results[0] if len(results) == 1 else torch.cat(results)

    def turns(
        self, x: Tensor, t: Tensor, class_labels: Tensor | None = None
    ) -> Iterator[tuple[Tensor, Tensor, Taps]]:
        """Parts of the batch, each with taps that are valid until the next part is asked for."""
        if (class_labels is None) != (self.unet.class_embedding is None):
            raise ValueError(
                f"this U-Net {'needs' if class_labels is None else 'takes no'} class_labels"
            )
        terms = (
            self._terms[self._rows[t]]
            if class_labels is None
            else self._time_terms(t, class_labels)
        )
        image = 2 * x - 1 if self._centers else x
        if not (self._native and runs_natively(x)):
            yield x, t, self._run(self._engine, self._engine.laid_out(image), terms)
            return
        if self._buffers_for[0] != x.shape:
            self._buffers_for, self._tapes = (x.shape, []), {}
        turns = math.ceil(x[:, 0].numel() / (PIXELS_A_THREAD * torch.get_num_threads()))
        size = math.ceil(len(x) / turns)
        for start in range(0, len(x), size):
            part = slice(start, start + size)
            yield x[part], t[part], self._replay(image[part], terms[part])

    def _replay(self, x: Tensor, terms: Tensor) -> Taps:
        if len(x) not in self._tapes:
            tape = Tape(self._buffers_for[1])
            image, terms = tape.new(x.shape, x).copy_(x), terms.clone()
            self._tapes[len(x)] = tape, image, terms, self._run(tape, image, terms)
        else:
            tape, image, held, _ = self._tapes[len(x)]
            image.copy_(x)
            held.copy_(terms)
            tape.replay()
        return self._tapes[len(x)][3]

    def _time_terms(self, t: Tensor, labels: Tensor | None) -> Tensor:
        unet, dtype = self.unet, self.unet.conv_in.weight.dtype
        embedding = unet.time_embedding(unet.time_proj(t).to(dtype))
        if labels is not None:
            labels = unet.time_proj(labels).to(dtype) if self._embeds_labels_as_time else labels
            embedding = embedding + unet.class_embedding(labels).to(dtype)
        terms = blocks.joined_time_terms(self._resnets, embedding)
        terms += [self.net.time_terms(t) for _ in self._tapped]
        return terms[0] if len(terms) == 1 else torch.cat(terms, 1)

    def _run(self, engine: Engine, x: Tensor, terms: Tensor) -> Taps:
        unet, each_terms = self.unet, list(terms.split(self._widths, 1))
        x = engine.conv([x], [blocks.filter_of(unet.conv_in)])
        skips, coarse = [x], None
        for block, takes_skip, gives_skip in self._route:
            if block in self._tapped:
                coarse = x
            if isinstance(block, ResnetBlock2D):
                x = blocks.resnet(
                    engine, block, [x, skips.pop()] if takes_skip else [x], each_terms.pop(0)
                )
            else:
                x = _OTHER_BLOCKS[stock_class(block)](engine, block, x)
            if gives_skip:
                skips.append(x)
        norm = blocks.norm_of(unet.conv_norm_out)
        out = engine.conv([x], [blocks.filter_of(unet.conv_out)], norm)
        if coarse is None:
            return Taps(out, out, out, out)  # with no adapter, only the first is read
        added = self.net.adapter(engine, x, coarse, each_terms.pop(), self.net.norms())
        return Taps(out, x, coarse, added)


_OTHER_BLOCKS: dict[type, Any] = {
    Attention: blocks.attention,
    Upsample2D: blocks.upsample,
    Downsample2D: blocks.downsample,
}
