import re
import runpy
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

SETUP = runpy.run_path("setup.py")


@pytest.mark.parametrize(
    ("torch_list", "wanted"),
    [
        ("8.0;8.6 9.0+PTX", "80-real;86-real;90"),
        ("9.0a, 12.0", "90a-real;120-real"),
        ("Ampere;Hopper+PTX", "80-real;86;90"),
    ],
)
def test_architecture_lists(torch_list, wanted):
    assert SETUP["cuda_architectures"](torch_list) == wanted


def test_a_bad_architecture_is_named():
    with pytest.raises(SystemExit, match="sm_90"):
        SETUP["cuda_architectures"]("sm_90")


def test_cuda_is_built_only_where_nvcc_is_found(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.delenv("DUALKERN_CUDA", raising=False)
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
    assert SETUP["cuda_options"]() == []
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/nvcc").touch(0o755)
    assert SETUP["cuda_options"]()[1].endswith("80-real;90")  # the last one ships PTX


def test_the_sdist_holds_every_source_and_the_type_marker(tmp_path):
    copy = tmp_path / "project"
    unwanted = shutil.ignore_patterns(".*", "build", "out", "*.egg-info", "*.so", "__pycache__")
    shutil.copytree(".", copy, ignore=unwanted)
    build = "from setuptools.build_meta import build_sdist; build_sdist('..')"
    subprocess.run([sys.executable, "-c", build], cwd=copy, check=True, capture_output=True)
    with tarfile.open(next(tmp_path.glob("*.tar.gz"))) as archive:
        packed = {name.partition("/")[2] for name in archive.getnames()}
    sources = [*(copy / "csrc").rglob("*.*"), *(copy / "dualkern").rglob("*.*")]
    wanted = {str(path.relative_to(copy)) for path in sources}
    assert wanted | {"CMakeLists.txt", "LICENSE", "dualkern/py.typed"} <= packed


def test_nothing_is_built_for_this_processor_alone_or_with_fast_math():
    recipes = Path("CMakeLists.txt").read_text() + Path("setup.py").read_text()
    assert not re.search(r"-m(arch|cpu)=|fast.math", recipes)
