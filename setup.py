"""Builds the extension with CMake and ninja. The metadata is in pyproject.toml."""

import os
import re
import shutil
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

DEFAULT_ARCHITECTURES = "7.5 8.0 9.0+PTX"
NAMED_ARCHITECTURES = {
    "Volta": "7.0+PTX",
    "Turing": "7.5+PTX",
    "Ampere": "8.0 8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 12.0+PTX",
}


def cuda_architectures(torch_list: str) -> str:
    """Translate TORCH_CUDA_ARCH_LIST into CMake's spelling."""
    for name, numbers in NAMED_ARCHITECTURES.items():
        torch_list = torch_list.replace(name, numbers)
    targets = []
    for entry in re.findall(r"[^\s;,]+", torch_list):
        match = re.fullmatch(r"(\d+)\.(\d[af]?)(\+PTX)*", entry)
        if not match:
            sys.exit(f"TORCH_CUDA_ARCH_LIST: expected entries such as 8.0 or 9.0+PTX, got {entry}")
        major, minor, ptx = match.groups()
        targets.append(f"{major}{minor}{'' if ptx else '-real'}")
    return ";".join(targets)


def cuda_options() -> list[str]:
    if os.environ.get("DUALKERN_CUDA") == "0":
        return []
    home = os.environ.get("CUDA_HOME")
    folders = [f"{home}/bin"] if home else [*os.get_exec_path(), "/usr/local/cuda/bin"]
    nvcc = shutil.which("nvcc", path=os.pathsep.join(folders))
    if not nvcc:
        return []
    wanted = os.environ.get("TORCH_CUDA_ARCH_LIST") or DEFAULT_ARCHITECTURES
    return [
        f"-DCMAKE_CUDA_COMPILER={nvcc}",
        f"-DCMAKE_CUDA_ARCHITECTURES={cuda_architectures(wanted)}",
    ]


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        import pybind11

        built = Path(self.build_temp, "module").resolve()
        # The cache would remember an nvcc that is no longer wanted.
        Path(self.build_temp, "CMakeCache.txt").unlink(missing_ok=True)
        configure = [
            *("cmake", "-S", str(Path(__file__).parent), "-B", self.build_temp),
            "-GNinja",
            "-DCMAKE_BUILD_TYPE=Release",
            f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={built}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
        ]
        self.spawn([*configure, *cuda_options()])
        self.spawn(["cmake", "--build", self.build_temp])
        target = Path(self.get_ext_fullpath(ext.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        self.copy_file(str(built / target.name), str(target))


if __name__ == "__main__":
    setup(ext_modules=[Extension("dualkern._C", sources=[])], cmdclass={"build_ext": CMakeBuild})
