"""Fits a table's last step, and an upgraded model's adapter with it, to look like the data.

Only the last step changes, so the runs are made once, and no gradient meets the network.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..models import Denoiser
from ..models.fused.adapter import Upgraded, with_adapter
from ..ops import dual_x0
from .critic import Critic, gap
from .draft import Draft, Step, clipped, columns, combined, directions, follow
from .taps import POOL_BYTES, Tapped, Tapper
from .teacher import Cases

UPDATES, BATCH_SIZE, LEARNING_RATE = 300, 16, 4e-3
# The prices of moving an image from where the table had it, and of moving an earlier estimate.
STAY, STAY_EARLIER = 2.0, 20.0
MEMORY = 0.8  # of past batches' mean, which steadies the gradient


def match_data(
    model: Denoiser, cases: Cases, draft: Draft, critic: Critic, generator: torch.Generator
) -> tuple[Draft, dict[str, Tensor] | None]:
    """The new draft, and the weights of the adapter that goes with it."""
    ending = _Ending(model, cases, draft)
    optimizer = torch.optim.Adam(ending.parameters, betas=(0.8, 0.99))
    past = cases.x_T.new_zeros(())
    for update in range(UPDATES):
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(update / 10, 1 - update / UPDATES)
        images, price = ending(generator)
        rows = critic(images)
        loss = (1 - MEMORY) * gap(rows) + MEMORY * 2 * (past * rows.mean(0)).sum() + price
        optimizer.zero_grad()
        loss.backward(inputs=ending.parameters)
        optimizer.step()
        past = MEMORY * past + (1 - MEMORY) * rows.detach().mean(0)
    weights = None if ending.net is None else ending.net.adapter.state_dict()
    return (
        draft.ending_in(ending.weights().detach()),
        weights and {name: x.cpu() for name, x in weights.items()},
    )


class _Ending:
    """The last step of many runs, as a function of its weights and of the adapter."""

    def __init__(self, model: Denoiser, cases: Cases, draft: Draft) -> None:
        self._model, self._draft = model, draft
        self.net: Any = None  # a twin of the network, if it has an adapter that can be fitted
        if isinstance(model.net, Upgraded) and cases.uncond is None:
            self.net = with_adapter(model, model.net.adapter.state_dict()).net
        self._gather(cases)
        self._start, self._directions = draft.weights[-1].clone(), directions(self._columns)
        self._place = nn.Parameter(torch.zeros_like(self._start))
        self.parameters = [self._place]
        if self.net is not None:
            self.parameters += self.net.adapter.requires_grad_().parameters()
            # The adapter acts through x̂, which takes over some of the blend's weight.
            self._start[1:3] += (1 - self._start[2]) * self._start.new_tensor([-1, 1])

    def _gather(self, cases: Cases) -> None:
        tapper, kept, held = self.net and Tapper(self.net), [], 0
        taps: list[list[Tapped]] = []
        for start in range(0, len(cases.x_T), BATCH_SIZE):
            part = cases[start : start + BATCH_SIZE]
            steps = follow(self._model, part, self._draft)
            kept.append(torch.stack(columns(steps)))
            taps.append([] if tapper is None else list(self._tap(tapper, part, steps, start)))
            held += kept[-1].nbytes + sum(x.nbytes for tapped in taps[-1] for x in tapped)
            if held >= POOL_BYTES:
                break
        self._columns = torch.cat(kept, 1).unbind()
        self._taps = [Tapped.joined(parts) for parts in zip(*taps, strict=True)]

    def _tap(self, tapper: Tapper, cases: Cases, steps: list[Step], start: int) -> Iterator[Tapped]:
        """The last step of each run, and then one of its earlier steps, which take turns."""
        states = torch.stack([step.x for step in steps])
        runs = torch.arange(len(cases.x_T), device=states.device)
        timesteps = runs.new_tensor(self._draft.timesteps)
        labels = {name: x.to(states.device) for name, x in cases.cond.items()}
        yield tapper(states[-1], timesteps[-1].expand(len(runs)), **labels)
        if len(steps) > 1:
            turns = (start + runs) % (len(steps) - 1)
            yield tapper(states[turns, runs], timesteps[turns], **labels)

    def weights(self) -> Tensor:
        return self._start + self._place @ self._directions

    def __call__(self, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """A batch of images, and the price of what has moved."""
        rows = torch.randperm(len(self._columns[0]), generator=generator)[:BATCH_SIZE]
        images, taps = [x[rows] for x in self._columns], [x.rows(rows) for x in self._taps]
        before = clipped(self._model, combined(self._draft.weights[-1], images))
        if taps:
            images[1:3] = self._estimates(taps[0], self.net)
        after = clipped(self._model, combined(self.weights(), images))
        price = STAY * F.mse_loss(after, before)
        for earlier in taps[1:]:
            with torch.no_grad():
                wanted = self._estimates(earlier, self._model.net)
            price = price + STAY_EARLIER * F.mse_loss(self._estimates(earlier, self.net), wanted)
        return after, price

    def _estimates(self, taps: Tapped, net: Any) -> Tensor:
        """The two that the adapter has a hand in: the blend, and x̂."""
        heads = taps.heads(net)
        blend = dual_x0(heads, taps.x_t, taps.t, net.schedule)
        return clipped(self._model, torch.stack([blend, heads[:, : blend.shape[1]]]))
