"""The ways to sample that `dualkern bench sample` compares. All run DDIM from the same noise."""

import sys
import timeit
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..graphs import capture
from ..models import Denoiser
from ..sampling import Sampler
from ..sampling.guidance import LABELS
from ..sampling.network import Network

Predict = Callable[[Tensor, Tensor], Tensor]


class Task(NamedTuple):
    model: Denoiser
    steps: int
    dtype: torch.dtype


class Runner(NamedTuple):
    sample: Callable[[Tensor], Tensor]
    predict: Predict  # one network call


def ours(task: Task, **options: Any) -> Runner:
    model, steps, dtype = task
    sampler = Sampler(model, steps, "ddim", "leading", dtype=dtype, **options)

    def predict(x: Tensor, t: Tensor) -> Tensor:
        network = Network(model, [int(t[0])], dtype, False, options.get("fuse", True))
        with network.running(x):
            return _packed(network(x, t, **_labels(model, x)))

    return Runner(lambda x: sampler(x, _labels(model, x)), predict)


def eager(task: Task, layout: torch.memory_format = torch.contiguous_format) -> Runner:
    network = _Plain(task.model).to(task.dtype).to(memory_format=layout)
    return _in_diffusers_loop(task, lambda x, t: network(x.contiguous(memory_format=layout), t))


def compiled(task: Task, mode: str | None = None) -> Runner:
    torch._inductor.config.freezing = True
    network = _Plain(task.model).to(task.dtype).to(memory_format=torch.channels_last)
    return _in_diffusers_loop(task, torch.compile(network, mode=mode, dynamic=False))


def whole_loop_graph(build: Callable[[Task], Runner], task: Task) -> Runner:
    """Every step of a peer, its scheduler included, as one CUDA graph."""
    loop = build(task)

    @cache
    def recorded(shape: torch.Size, device: torch.device) -> tuple[Tensor, Any]:
        x = torch.zeros(shape, device=device)
        return x, capture(lambda: x.copy_(loop.sample(x)), device)

    def sample(x_T: Tensor) -> Tensor:
        x, graph = recorded(x_T.shape, x_T.device)
        x.copy_(x_T)
        graph.replay()
        return x.clone()

    return Runner(sample, loop.predict)


def openvino(task: Task) -> Runner:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # it would report usage
    import openvino

    batch = {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(
        _Plain(task.model), _example(task, 2), dynamic_shapes=(batch,) * 2
    )
    converted = openvino.convert_model(program)
    precision = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16"}[task.dtype]
    threads = torch.get_num_threads()

    def in_streams(size: int, streams: int) -> Predict:
        converted.reshape({i: list(x.shape) for i, x in enumerate(_example(task, size // streams))})
        settings = {"INFERENCE_PRECISION_HINT": precision, "INFERENCE_NUM_THREADS": threads}
        network = openvino.compile_model(converted, "CPU", {**settings, "NUM_STREAMS": streams})
        requests = [network.create_infer_request() for _ in range(streams)]

        def predict(x: Tensor, t: Tensor) -> Tensor:
            for request, *some in zip(requests, x.chunk(streams), t.chunk(streams), strict=True):
                request.start_async([part.numpy() for part in some])
            for request in requests:
                request.wait()
            return torch.from_numpy(np.concatenate([r.get_output_tensor().data for r in requests]))

        return predict

    @cache
    def quickest(size: int) -> Predict:
        """All threads on the whole batch, or each on a share of it."""
        candidates = [in_streams(size, streams) for streams in {1, np.gcd(size, threads).item()}]
        example = _example(task, size)
        return min(
            candidates, key=lambda f: min(timeit.repeat(partial(f, *example), number=1, repeat=3))
        )

    return _in_diffusers_loop(task, lambda x, t: quickest(len(x))(x, t))


Build = Callable[[Task], Runner]

OURS: dict[str, Build] = {"dualkern": ours, "dualkern-unfused": partial(ours, fuse=False)}
OURS_ON_CUDA = OURS | {"dualkern-no-graph": partial(ours, graph=False)}
# The strongest come first, in case the time runs out.
_IN_EAGER_TORCH: dict[str, Build] = {
    "channels-last": partial(eager, layout=torch.channels_last),
    "eager": eager,
}
PEERS: dict[str, Build] = {"openvino": openvino, "compile": compiled, **_IN_EAGER_TORCH}
PEERS_ON_CUDA: dict[str, Build] = {
    "max-autotune": partial(whole_loop_graph, partial(compiled, mode="max-autotune-no-cudagraphs")),
    "compile": partial(compiled, mode="reduce-overhead"),
    "loop-graph": partial(whole_loop_graph, _IN_EAGER_TORCH["channels-last"]),
    **_IN_EAGER_TORCH,
}
COMPILED_PEERS = "max-autotune", "compile"


class _Plain(nn.Module):
    """The network as an exporter wants it: two tensors in, and one out."""

    def __init__(self, model: Denoiser) -> None:
        super().__init__()
        self.model = model
        self.eval()

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        return _packed(self.model(x, t, **_labels(self.model, x)))


def _in_diffusers_loop(task: Task, predict: Predict) -> Runner:
    from diffusers import DDIMScheduler

    model = task.model
    if model.prediction == "mean":
        raise ValueError("diffusers cannot sample a model that predicts the mean")
    scheduler = DDIMScheduler(
        len(model.schedule),
        prediction_type="sample" if model.prediction == "dual" else model.prediction,
        clip_sample=model.clip is not None,
        clip_sample_range=model.clip or 1.0,
    )
    scheduler.alphas_cumprod = model.schedule.alphas_cumprod.float()
    scheduler.set_timesteps(task.steps)

    @torch.no_grad()
    def sample(x: Tensor) -> Tensor:
        channels = x.shape[1]
        for t in scheduler.timesteps.tolist():
            out = predict(x, torch.full((len(x),), t, device=x.device)).float()
            guess = out[:, :channels]
            if model.prediction == "dual":
                a, eps = scheduler.alphas_cumprod[t], out[:, channels : 2 * channels]
                gate = out[:, 2 * channels, None].sigmoid()
                guess = torch.lerp((x - (1 - a).sqrt() * eps) / a.sqrt(), guess, gate)
            x = scheduler.step(guess, t, x, use_clipped_model_output=True).prev_sample
        return x

    return Runner(sample, torch.no_grad()(predict))


def _labels(model: Denoiser, x: Tensor) -> dict[str, Tensor]:
    """The same class for every image, since a peer may split the batch."""
    return {LABELS: x.new_zeros(x.shape[0], dtype=torch.int64)} if model.classes else {}


def _packed(out: Any) -> Tensor:
    return out if isinstance(out, Tensor) else torch.cat(out, 1)


def _example(task: Task, size: int) -> tuple[Tensor, Tensor]:
    assert task.model.shape is not None
    return torch.randn(size, *task.model.shape), torch.ones(size, dtype=torch.int64)
