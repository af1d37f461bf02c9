"""The commands of `make gpu-check`. A stage is a list of waves, whose jobs run at the same time."""

import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

Wave = dict[str, list[str]]  # each job's commands, in order

PYTHON = shlex.quote(sys.executable)
PYTEST = f"env OMP_NUM_THREADS=1 {PYTHON} -m pytest -q --tb=short -p no:cacheprovider"
OPS = "q_sample", "dual_step", "dual_loss+backward", "dual_step_loss"
EXTRACTOR = "test_resnet"


class Setting(NamedTuple):
    device: str
    card: str
    out: Path
    scratch: Path

    @property
    def on_gpu(self) -> bool:
        return self.device == "cuda"

    def result(self, name: str) -> Path:
        return self.out / f"{name}-{self.card}.json"

    def command(self, arguments: str, result: str | None = None) -> str:
        """Naming the backend makes its absence an error."""
        line = f"{PYTHON} -m dualkern {arguments} --device {self.device} --backend {self.device}"
        return (
            f"{line} --json {shlex.quote(str(self.result(result)))} --overwrite" if result else line
        )


def correctness(setting: Setting) -> list[Wave]:
    tests = f"{PYTEST} --require-gpu -m gpu -n 8 --dist worksteal"
    if not setting.on_gpu:
        tests = (
            f"{PYTEST} -n 2 --dist worksteal tests/backends tests/ops tests/fused tests/sampling"
        )
        tests += " tests/interop tests/without_gpu"
    checks = {"doctor": [f"{PYTHON} -m dualkern doctor"], "tests": [tests]}
    return [checks | _every_command(setting) | (_sanitizers() if setting.on_gpu else {})]


def _every_command(setting: Setting) -> Wave:
    at, run = shlex.quote(str(setting.scratch)), setting.command
    weights = f"timm.create_model('{EXTRACTOR}').state_dict()"
    save = f"import sys, timm, torch; torch.save({weights}, sys.argv[1])"
    return {
        "sample, eval and inspect": [
            run(f"sample --num 64 --out {at}/images"),
            f'{PYTHON} -c "{save}" {at}/extractor.pt',  # random, since nothing can be fetched
            run(
                f"eval fashion-mnist --data {at}/images --num 32 --steps 3 "
                f"--extractor timm:{EXTRACTOR} --weights {at}/extractor.pt"
            ),
            run(f"eval fashion-mnist --data {at}/images --bound --bound-steps 4 --num 32"),
            run(f"inspect --num 4 --steps 4 --out {at}/figures"),
        ],
        "train, upgrade and tune": [
            f"{PYTHON} -m dualkern sample --num 64 --out {at}/data.npz --device cpu",
            run(f"train {at}/data.npz --out {at}/run --prediction epsilon --steps 60"),
            run(f"upgrade {at}/run --data {at}/data.npz --num 64 --out {at}/dual"),
            run(f"tune {at}/dual --steps 3 --num 16 --trials 2 --rounds 1 --out {at}/tuned"),
        ],
    }


def _sanitizers() -> Wave:
    def sanitized(tool: str, kernels: str, tests: str) -> list[str]:
        # Without torch's caching allocator, each tensor has bounds of its own.
        return [
            "env PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode=1 "
            f"--tool={tool} --target-processes=all --kernel-name regex={kernels} "
            f"{PYTEST} --require-gpu -m gpu {tests}"
        ]

    small = "(small_and_odd or dense_vectors or many_blocks or do_not_merge)"
    layouts = f"tests/backends/test_layouts.py -k '{small} and not reference and {{}}'"
    norms = "tests/ops/test_group_norm.py -k '(shapes or large_maps) and triton'"
    convolutions = "tests/fused/test_triton_convolution.py -k every_tiling"
    return {
        "memcheck, CUDA": sanitized("memcheck", "walk|add_up", layouts.format("cuda")),
        "racecheck, CUDA": sanitized("racecheck", "walk|add_up", layouts.format("cuda")),
        "memcheck, Triton ops": sanitized("memcheck", "walk|add_up", layouts.format("triton")),
        "memcheck, norms": sanitized("memcheck", "norm_(whole|tiles|groups)", norms),
        "memcheck, convolutions": sanitized("memcheck", "convolve$|pack_filters", convolutions),
    }


def sampling(setting: Setting) -> list[Wave]:
    options = "cifar10 --dtype bfloat16 --batch-size 16 256 --seconds 400"
    if not setting.on_gpu:
        options = "tiny --batch-size 2 --peers channels-last --seconds 20"
    return [{"bench sample": [setting.command(f"bench sample {options}", "sample")]}]


def training(setting: Setting) -> list[Wave]:
    shapes, presets = "128x3x32x32 256x3x256x256", ("tiny", "cifar10")
    train = "bench train --precision bfloat16 --peers eager-channels-last compile"
    if not setting.on_gpu:
        shapes, presets = "2x3x8x8", ("tiny",)
        train = "bench train --batch-size 2 --peers eager-channels-last"
    ops = f"bench ops --dtype float32 bfloat16 --shape {shapes}"
    run = setting.command
    # Compiling needs cores and timing needs a quiet card, so a first wave fills the caches.
    warm = {f"compile {op}": [run(f"{ops} --op {op} --seconds 0.01")] for op in OPS}
    warm |= {
        f"compile {name}": [run(f"{train} --preset {name} --seconds 0.01")] for name in presets
    }
    return [
        warm,
        {"bench ops": [run(f"{ops} --op {' '.join(OPS)} --seconds 0.3", "ops")]},
        {"bench train": [run(f"{train} --preset {' '.join(presets)} --seconds 3", "train")]},
    ]


STAGES: dict[str, Callable[[Setting], list[Wave]]] = {
    "correctness": correctness,
    "sampling": sampling,
    "training": training,
}
