"""Draws and scores the rows of a table. Samples are kept, so a larger run continues a smaller."""

import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import median, stdev
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor

import dualkern as dk
from dualkern.data import Images, to_bytes
from dualkern.evaluation.features import data_features, through_jpeg
from dualkern.evaluation.scores import Kid, covered, kid
from dualkern.models.digest import model_digest
from dualkern.sampling.noise import fill_normal, image_generators
from dualkern.storage.tensors import tensors_digest, write_tensors

BATCH_SIZE, HALVINGS = 16, 12
# Smaller inputs and bfloat16 make them affordable on a CPU.
EXTRACTORS = {
    "inception": ("timm:inception_v3.tv_in1k", 160),
    "dinov2": ("dinov2", 112),
    "resnet50": ("timm:resnet50.a1_in1k", 160),
}


class Row(NamedTuple):
    series: str
    steps: int
    model: dk.Denoiser
    solve: Callable[[Tensor], Tensor]
    settings: Mapping[str, Any]

    @property
    def name(self) -> str:
        return f"{self.series}, {self.steps} steps"


def our_row(series: str, model: dk.Denoiser, steps: int, *options: Any, **more: Any) -> Row:
    sampler = dk.Sampler(model, steps, *options, **more)
    return Row(series, steps, model, sampler, sampler.options)


def drawn(row: Row, num: int, seed: int, work: Path) -> list[Path]:
    """A file for each batch, with its pixels and its seconds an image."""
    folder = work / tensors_digest([], (model_digest(row.model), row.steps, dict(row.settings)))
    paths = {start: folder / f"{seed}-{start}.safetensors" for start in range(0, num, BATCH_SIZE)}
    for start, path in paths.items():
        if not path.exists():
            x_T = torch.empty(BATCH_SIZE, *row.model.shape or ())
            fill_normal(x_T, image_generators(seed, range(start, start + BATCH_SIZE), x_T.device))
            began = time.process_time()
            pixels = to_bytes(row.solve(x_T))
            seconds = torch.tensor((time.process_time() - began) / BATCH_SIZE)
            write_tensors(path, {"pixels": pixels, "seconds": seconds}, {})
    return list(paths.values())


class Scorer:
    def __init__(
        self, work: Path, data: Path, data_num: int, extractors: Sequence[str], jpeg: bool
    ) -> None:
        self.work, self.jpeg, images = work, jpeg, Images(data)
        self.extractors = {
            key: dk.Extractor(EXTRACTORS[key][0], size=EXTRACTORS[key][1], dtype=torch.bfloat16)
            for key in extractors
        }
        self.real = {key: data_features(images, data_num, e) for key, e in self.extractors.items()}
        self.record = {
            "data": {"holds": images.description, "num": data_num},
            "samples_through_jpeg": jpeg,
            "extractors": {key: extractor.record for key, extractor in self.extractors.items()},
        }
        self._scored: dict[tuple[str, int, str], tuple[Kid, Tensor]] = {}

    def score(self, row: Row, num: int, seed: int) -> dict[str, Any]:
        """KID is multiplied by 1000. Seconds are the process's CPU time for one image."""
        paths = drawn(row, num, seed, self.work)
        result = {
            **{"series": row.series, "steps": row.steps, "settings": row.settings},
            **{"num": len(paths) * BATCH_SIZE, "seed": seed},
            "seconds": round(median(float(load_file(path)["seconds"]) for path in paths), 4),
        }
        for name, real in self.real.items():
            ours = torch.cat([self._features(path, self.extractors[name]) for path in paths])
            found, _ = self._scored[row.name, seed, name] = kid(ours, real), ours
            result[name] = _thousandths(found) | {
                "precision": round(covered(ours, real), 3),
                "recall": round(covered(real, ours), 3),
            }
        print(row.name, *(result[name] for name in self.real), flush=True)
        return result

    def difference(self, first: Row, second: Row, seed: int) -> dict[str, Any]:
        """Of two rows that were scored on the same noises."""
        result: dict[str, Any] = {"row": first.name, "minus": second.name}
        for name, real in self.real.items():
            (ours, a), (theirs, b) = (self._scored[row.name, seed, name] for row in (first, second))
            result[name] = _thousandths(ours.minus(theirs)) | _recall_difference(a, b, real)
        print(*result.values(), flush=True)
        return result

    def _features(self, samples: Path, extractor: dk.Extractor) -> Tensor:
        path = samples.with_suffix(f".{tensors_digest([], (extractor.record, self.jpeg))}")
        if not path.exists():
            pixels = load_file(samples)["pixels"]
            features = extractor(through_jpeg(pixels) if self.jpeg else pixels)
            write_tensors(path, {"features": features}, {})
        return load_file(path)["features"]


def _recall_difference(first: Tensor, second: Tensor, real: Tensor) -> dict[str, float]:
    """The error is the scatter over random halves of all three sets, which is the whole's error."""

    def difference(samples: Tensor | slice, images: Tensor | slice) -> float:
        return covered(real[images], first[samples]) - covered(real[images], second[samples])

    generator = torch.Generator().manual_seed(0)
    halves = [
        difference(*(torch.randperm(len(x), generator=generator)[::2] for x in (first, real)))
        for _ in range(HALVINGS)
    ]
    whole = difference(slice(None), slice(None))
    return {"recall": round(whole, 3), "recall_error": round(stdev(halves), 3)}


def _thousandths(found: Kid) -> dict[str, float]:
    return {"kid": round(1000 * found.value, 2), "error": round(1000 * found.error, 2)}
