"""Builds, tests and times the GPU code on a machine that has a GPU, with no network.

Goes on past a failure. Adds to gpu-check.log and gpu-check.json in the output folder.
"""

import argparse
import json
import os
import subprocess
import sys
import time
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
WHEELS, PACKAGES = ROOT / "build/gpu-wheels", ROOT / "build/gpu-packages"
REPORT = ROOT / "build/gpu-bench.json"
STAGE_SECONDS = 460

PYTHON = [sys.executable]
DUALKERN = [*PYTHON, "-m", "dualkern"]
PYTEST = [*PYTHON, "-m", "pytest", "-q", "--tb=short", "--require-gpu", "-m", "gpu"]
WORKERS = ["-n", str(min(8, os.cpu_count() or 1))]
SMALL_CASES = "(small_and_odd or dense_vectors or many_blocks or do_not_merge) and not reference"
SHAPES = ["1x3x32x32", "128x3x32x32", "32x3x256x256", "256x3x256x256"]


def sanitized(tool: str, backend: str) -> list[str]:
    # Without torch's caching allocator, each tensor has bounds of its own.
    return [
        *("env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "compute-sanitizer", "--error-exitcode=1"),
        *(f"--tool={tool}", "--kernel-name", "regex=walk|add_up"),
        *(*PYTEST, "tests/backends/test_layouts.py", "-k", f"{SMALL_CASES} and {backend}"),
    ]


def bench(backend: str, dtype: str) -> list[list[str]]:
    options = ["--backend", backend, "--dtype", dtype, "--shape", *SHAPES, "--seconds", "0.4"]
    return [[*DUALKERN, "bench", "ops", "--device", "cuda", *options, "--json", str(REPORT)]]


def bench_sample(peers: list[str]) -> list[list[str]]:
    options = ["--dtype", "bfloat16", "--batch-size", "16", "256", "--peers", *peers]
    limit = ["--seconds", str(STAGE_SECONDS - 30), "--json", str(REPORT)]
    return [[*DUALKERN, "bench", "sample", "cifar10", "--device", "cuda", *options, *limit]]


def stages(out: Path) -> dict[str, list[list[str]]]:
    sample = [*DUALKERN, "sample", "--device", "cuda", "--num", "1024", "--batch-size", "256"]
    training = ["--device", "cuda", "--preset", "cifar10", "--precision", "bfloat16"]
    return {
        "build": [[*PYTHON, "setup.py", "build_ext", "--inplace"], [*DUALKERN, "doctor"]],
        "tests": [[*PYTEST, *WORKERS, "-k", "not triton"]],
        "tests-triton": [[*PYTEST, *WORKERS, "-k", "triton"]],
        "sanitizer": [
            sanitized("memcheck", "cuda"),
            sanitized("racecheck", "cuda"),
            sanitized("memcheck", "triton"),
        ],
        "bench-float32": bench("cuda", "float32"),
        "bench-bfloat16": bench("cuda", "bfloat16"),
        "bench-float16": bench("cuda", "float16"),
        "bench-triton": bench("triton", "bfloat16"),
        "bench-sample": bench_sample(["channels-last", "loop-graph", "compile"]),
        "bench-sample-autotune": bench_sample(["max-autotune"]),
        "bench-train": [[*DUALKERN, "bench", "train", *training, "--json", str(REPORT)]],
        "sample": [[*sample, "--out", str(out / "samples.png"), "--overwrite"]],
    }


def prepare_environment() -> dict[str, object]:
    """Put the carried wheels on the path, and build for this card alone."""
    for wheel in WHEELS.glob("*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(PACKAGES)
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, (ROOT, PACKAGES)))
    os.environ["HF_HUB_OFFLINE"] = "1"

    import torch
    import triton

    card, capability = None, (9, 0)
    if torch.cuda.is_available():
        card, capability = torch.cuda.get_device_name(), torch.cuda.get_device_capability()
    os.environ.setdefault("TORCH_CUDA_ARCH_LIST", "{}.{}".format(*capability))
    return {"card": card, "torch": str(torch.__version__), "triton": triton.__version__}


def run_stage(commands: list[list[str]], log: Path) -> dict[str, object]:
    REPORT.unlink(missing_ok=True)
    start, codes = time.monotonic(), []
    with log.open("a", buffering=1) as file:
        for command in commands:
            left = max(1, round(start + STAGE_SECONDS - time.monotonic()))
            print("\n$", *command, file=file)
            limited = ["timeout", "--kill-after=5", str(left), *command]
            codes.append(subprocess.run(limited, cwd=ROOT, stdout=file, stderr=file).returncode)
    result = {"passed": not any(codes), "exit_codes": codes}
    report = json.loads(REPORT.read_text()) if REPORT.exists() else {}
    return {**result, "seconds": round(time.monotonic() - start), **report}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", help=f"{', '.join(stages(ROOT))} (default: all)")
    parser.add_argument("--out", type=Path, default=ROOT / "out")
    options = parser.parse_args()
    out = options.out.resolve()
    known = stages(out)
    if unknown := set(options.stages) - known.keys():
        parser.error(f"unknown stage {unknown.pop()}; choose from {', '.join(known)}")

    out.mkdir(parents=True, exist_ok=True)
    log, summary_path = out / "gpu-check.log", out / "gpu-check.json"
    summary = json.loads(summary_path.read_text()) if summary_path.exists() else {}
    machine, failed = prepare_environment(), False
    for name in options.stages or known:
        summary[name] = result = machine | run_stage(known[name], log)
        summary_path.write_text(json.dumps(summary, indent=1) + "\n")
        print(f"{name}: {'passed' if result['passed'] else 'FAILED'} in {result['seconds']} s")
        failed |= not result["passed"]
    print(f"See {log} and {summary_path}")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
