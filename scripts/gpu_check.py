"""Builds, tests and times the GPU code on a machine that has a GPU, with no network.

Each stage takes under eight minutes, goes on past a failure, and writes its results as it goes.
With --device cpu it rehearses the same commands at small sizes.
"""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
import sysconfig
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

from gpu_stages import STAGES, Setting, Wave

ROOT = Path(__file__).resolve().parents[1]
WHEELS, PACKAGES = ROOT / "build/gpu-wheels", ROOT / "build/gpu-packages"
STAGE_SECONDS = {"cuda": 470, "cpu": 1800}
FALLBACK = "FallbackWarning"  # a slow path must not pass for our kernels


def prepare_environment(device: str) -> dict[str, str]:
    """Puts the carried wheels on the path, and builds for this card alone."""
    for wheel in WHEELS.glob("*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(PACKAGES)
    os.environ |= {
        "PYTHONPATH": os.pathsep.join(map(str, (ROOT, PACKAGES))),
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]),
        "HF_HUB_OFFLINE": "1",
        "PYTHONUNBUFFERED": "1",
        "DUALKERN_TRACEBACK": "1",
    }

    import torch
    import triton

    card, capability = "cpu", (9, 0)
    if device == "cuda":
        card, capability = torch.cuda.get_device_name(), torch.cuda.get_device_capability()
    os.environ.setdefault("TORCH_CUDA_ARCH_LIST", "{}.{}".format(*capability))
    versions = {"torch": str(torch.__version__), "triton": triton.__version__}
    return {"device": card, **versions, "python": sysconfig.get_python_version()}


def build_if_need_be() -> list[Wave]:
    built = ROOT / f"dualkern/_C{sysconfig.get_config_var('EXT_SUFFIX')}"
    sources = [ROOT / "CMakeLists.txt", *(ROOT / "csrc").rglob("*.*")]
    if built.exists() and built.stat().st_mtime >= max(path.stat().st_mtime for path in sources):
        return []
    return [{"build": [f"{shlex.quote(sys.executable)} setup.py build_ext --inplace --force"]}]


def run_job(commands: list[str], deadline: float) -> tuple[dict[str, object], str]:
    """Runs commands in order until one fails. Returns the outcome, and all that they printed."""
    start, printed, passed, last_lines = time.monotonic(), "", True, []
    for command in commands:
        left = max(1, round(deadline - time.monotonic()))
        limited = ["timeout", "--signal=INT", "--kill-after=5", str(left), *shlex.split(command)]
        done = subprocess.run(
            limited, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        printed += f"\n$ {command}\n{done.stdout}"
        last_lines += re.findall(r"\d+ (?:passed|failed).* in [\d.]+s|\w+ SUMMARY: .*", done.stdout)
        if not (passed := done.returncode == 0 and FALLBACK not in done.stdout):
            break
    outcome = {"passed": passed, "seconds": round(time.monotonic() - start)}
    return outcome | ({"summary": last_lines} if last_lines else {}), printed


def run_stage(name: str, setting: Setting, machine: dict[str, str]) -> bool:
    deadline = time.monotonic() + STAGE_SECONDS[setting.device]
    jobs: dict[str, dict[str, object]] = {}
    # Two cores cannot rehearse a wave's jobs at once.
    with ThreadPoolExecutor(16 if setting.device == "cuda" else 1) as pool:
        for wave in [*build_if_need_be(), *STAGES[name](setting)]:
            running = {job: pool.submit(run_job, wave[job], deadline) for job in wave}
            for job, future in running.items():
                jobs[job], printed = future.result()
                with (setting.out / "gpu-check.log").open("a") as log:
                    log.write(printed)
                report = json.dumps({"machine": machine, "jobs": jobs}, indent=1)
                setting.result(f"check-{name}").write_text(report + "\n")
                verdict = "passed" if jobs[job]["passed"] else "FAILED"
                print(f"{name}, {job}: {verdict} in {jobs[job]['seconds']} s", flush=True)
    return all(job["passed"] for job in jobs.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", help=f"{', '.join(STAGES)} (default: all)")
    parser.add_argument("--out", type=Path, default=ROOT / "out")
    parser.add_argument("--device", choices=STAGE_SECONDS, default="cuda")
    options = parser.parse_args()
    if unknown := set(options.stages) - STAGES.keys():
        parser.error(f"unknown stage {unknown.pop()}; choose from {', '.join(STAGES)}")

    out = options.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    machine = prepare_environment(options.device)
    card = re.sub(r"\W+", "-", machine["device"].lower().removeprefix("nvidia "))
    with TemporaryDirectory() as scratch:
        setting = Setting(options.device, card, out, Path(scratch))
        passed = [run_stage(name, setting, machine) for name in options.stages or STAGES]
    print(f"The results and gpu-check.log are in {out}")
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
