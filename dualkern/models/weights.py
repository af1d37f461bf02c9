"""Which of a diffusers model's files hold its weights, and whether they are whole."""

__lazy_modules__ = ["diffusers.pipelines.pipeline_loading_utils"]

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from diffusers.pipelines.pipeline_loading_utils import variant_compatible_siblings
from safetensors import SafetensorError, safe_open

from ..storage import blamed_on, read_json

STEM, SUFFIX = "diffusion_pytorch_model", ".safetensors"
VARIANTS = (None, "fp32", "fp16", "bf16")  # the most exact first


def choose_weights(names: Iterable[str]) -> tuple[str | None, list[str]]:
    """The best variant among a folder's files, and its one file or its shards and their index."""
    safe = {name for name in names if name.startswith(STEM) and SUFFIX in name}
    for variant in VARIANTS:
        with suppress(ValueError):  # which says that there is no such variant
            files, _ = variant_compatible_siblings(safe, variant)
            if any(name.endswith(SUFFIX) for name in files):
                return variant, sorted(files)
    return None, []


def checked_variant(folder: Path) -> str | None:
    """diffusers reports every failure to read weights alike, so their files are checked first."""
    variant, files = choose_weights(path.name for path in folder.iterdir() if path.exists())
    if not files:
        others = sorted(path.name for path in folder.glob(f"*{SUFFIX}") if path.exists())
        remedy = (
            f"give that name to the file that you want among {', '.join(others)}"
            if others
            else "fetch it again, or save a .bin file anew with diffusers: pickles are not read"
        )
        raise FileNotFoundError(f"{folder} has no {STEM}{SUFFIX}; {remedy}")
    shards: dict[str, set[str]] = {}
    for index in (folder / name for name in files if name.endswith(".json")):
        content = read_json(index)
        with blamed_on(index):
            for tensor, shard in content["weight_map"].items():
                shards.setdefault(shard, set()).add(tensor)
    whole = [name for name in files if "-of-" not in name]
    if not whole:
        raise _damaged(folder, "the shards have no index")
    for name, tensors in (shards or {whole[0]: set()}).items():
        if not (folder / name).exists():
            raise _damaged(folder, f"{name} is missing")
        try:
            with safe_open(folder / name, "pt") as file:
                absent = tensors.difference(file.keys())
        except SafetensorError as error:
            raise _damaged(folder, f"{name}: {error}") from error
        if absent:  # diffusers trusts the index, and would leave these uninitialised
            raise _damaged(folder, f"{name} lacks {min(absent)}")
    return variant


def _damaged(folder: Path, cause: str) -> OSError:
    return OSError(f"the weights in {folder} are damaged or incomplete; fetch them again ({cause})")
