import runpy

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
