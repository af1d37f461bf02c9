"""Builds the extension for the host under AddressSanitizer, with the CUDA kernels in it."""

import importlib.util
import os
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from dualkern.backends.native import CudaBackend

CSRC = Path(__file__).parents[2] / "csrc"
SANITIZE = ["-fsanitize=address,alignment", "-fno-sanitize-recover=all"]


def build(folder):
    import pybind11

    includes = Path(__file__).parent / "fake_cuda", pybind11.get_include()
    common = ["g++", "-std=c++17", "-fPIC", "-fvisibility=hidden", "-DDK_WITH_CUDA"]
    common += [f"-I{path}" for path in (*includes, sysconfig.get_paths()["include"])]
    # Fibers change stacks behind the sanitizer's back; tensors are on the heap.
    checked = ["-O1", *SANITIZE, "--param=asan-stack=0"]
    sources = dict.fromkeys(CSRC.glob("cuda/*.cu"), checked) | {CSRC / "module.cpp": []}

    def compile_one(source):
        built = folder / f"{source.name}.o"
        subprocess.run([*common, *sources[source], "-xc++", "-c", source, "-o", built], check=True)
        return built

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compile_one, sources))
    subprocess.run(["g++", "-shared", *SANITIZE, *objects, "-o", folder / "_C.so"], check=True)
    return folder / "_C.so"


def sanitized_environment():
    libraries = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    return os.environ | {"LD_PRELOAD": " ".join(libraries), "ASAN_OPTIONS": "detect_leaks=0"}


class EmulatedBackend(CudaBackend):
    def place(self, image):
        return 0, 0


@cache
def emulated_backend(path):
    spec = importlib.util.spec_from_file_location("emulated._C", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return EmulatedBackend(module)
