"""Fits a model's own solver for a number of steps, checks it on other noises, and saves it."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path

import torch
from tqdm import tqdm

from ..backends.reference import working_dtype
from ..evaluation import Extractor
from ..models import Denoiser, load
from ..models.digest import model_digest
from ..models.files import MANIFEST, can_save, write_model
from ..models.tables import Table, read_table, table_path, table_paths, write_table
from ..ops.checks import number
from ..sampling.conditioning import Conditioning, checked_branches, repeated_rows
from ..sampling.noise import fill_normal, image_generators
from ..schedule import check_count
from ..storage import is_unused, locked, new_folder
from ..training.process import claim_threads
from .critic import Critic
from .draft import Draft, follow
from .held_out import against_teacher, nearer_to_data, untuned
from .matching import match_data
from .polishing import polish
from .tables import finished, fit_table, search_timesteps
from .teacher import Cases, Teacher

MOST_STEPS, FEWEST_TEACHER_STEPS, TEACHER_STEPS_A_STEP = 50, 32, 3
# A round's cost grows with the square of the steps, and a long table is near its teacher already.
MOST_STEPS_POLISHED = 6
MATCHED_NUM, MATCH_HELD_OUT = 384, 64
SEED_OFFSET = 2**32  # keeps the noises apart from those that a user samples with small seeds


def tune(
    model: Denoiser,
    steps: int | Sequence[int],
    out: str | PathLike[str] | None = None,
    *,
    cond: Conditioning | None = None,
    uncond: Conditioning | None = None,
    guidance: float = 1.0,
    data: str | PathLike[str] | None = None,
    jpeg: bool = False,
    extractor: Extractor | None = None,
    detail: float = 1.0,
    num: int = 32,
    trials: int = 8,
    rounds: int = 2,
    seed: int = 0,
    batch_size: int = 32,
    overwrite: bool = False,
) -> dict[int, Table]:
    """Fit a table for each number of steps to a many-step solve of `num` noises.

    On half of them, up to `trials` lists of timesteps are tried first, and `rounds` rounds then fit
    all steps of a short table at once. A table's `record` has its error on `num` / 2 other noises.
    If that beats the untuned solver's, the table joins `model.tables`, where samplers find it, and
    is written to `out`: a new folder, or one that holds the model.

    With `data`, the last step and an upgraded model's adapter are then fitted until the samples
    look like that data to `extractor`, a ResNet-18 by default. `jpeg` is as for `evaluate`.

    The rows of the tensors in `cond` and `uncond` take turns. With `detail` above 1 the last step
    aims at that much stronger fine detail, for a model whose samples are softer than its data.
    """
    if not isinstance(model, Denoiser):
        raise TypeError(f"model must be a dualkern.Denoiser; got {type(model).__name__}")
    counts = list(dict.fromkeys(steps)) if isinstance(steps, Sequence) else [steps]
    for count in counts or [0]:
        check_count(count, "steps", most=min(MOST_STEPS, len(model.schedule) // 2))
    check_count(num, "num", least=2)
    check_count(trials, "trials")
    check_count(rounds, "rounds", least=0, most=100)
    check_count(seed, "seed", least=0)
    check_count(batch_size, "batch_size")
    if not 0.5 <= number(detail, "detail") <= 2:
        raise ValueError(f"detail must be from 0.5 to 2; got {detail}")
    if data is None and (jpeg or extractor is not None):
        raise ValueError("jpeg and extractor need data")
    digest = model_digest(model)
    claim_threads()

    draw = partial(_cases, model, seed, cond, uncond, guidance, batch_size)
    many = max(FEWEST_TEACHER_STEPS, TEACHER_STEPS_A_STEP * max(counts))
    slow = untuned(model, min(many, model.schedule.last_timestep("epsilon") + 1))
    record = {"num": num, "trials": trials, "rounds": rounds, "seed": seed, "detail": detail}
    record["teacher_steps"] = len(slow.timesteps)
    tables = {}
    stages = 1 + len(counts) * (trials + rounds + 1)
    with (
        nullcontext()
        if out is None
        else _writer(Path(out), model, digest, counts, overwrite) as write,
        tqdm(total=stages, desc="Tuning", disable=None, leave=False) as bar,
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        cases = draw(num + num // 2)
        critic = None if data is None else Critic(model, data, jpeg, extractor, cases.x_T.device)
        teacher = Teacher(cases, model.schedule, slow.timesteps, cases.states(slow))
        bar.update()
        for count in counts:
            draft = _fit(model, teacher[:num], count, trials, rounds, detail, bar.update)
            table = Table(
                draft.timesteps, *draft.as_table(), model.clip, float(guidance), digest, {}
            )
            table = replace(
                table, record=record | against_teacher(model, table, teacher[num:], detail)
            )
            if critic is not None and table.record["better"]:
                table = _matched(model, table, draft, draw(MATCH_HELD_OUT + MATCHED_NUM), critic)
            tables[count] = table
            bar.update()

        better = {count: table for count, table in tables.items() if table.record["better"]}
        model.tables |= better
        if write is not None and better:
            write(list(better.values()))
    for count in tables.keys() - better.keys():
        warnings.warn(f"the {count}-step table is no better than no table: dropped", stacklevel=2)
    return tables


def _fit(
    model: Denoiser,
    teacher: Teacher,
    steps: int,
    trials: int,
    rounds: int,
    detail: float,
    progress: Callable[[], object],
) -> Draft:
    half = teacher[: len(teacher.cases.x_T) // 2]
    draft, _ = fit_table(model, teacher, search_timesteps(model, half, steps, trials, progress))
    for _ in range(rounds if 1 < steps <= MOST_STEPS_POLISHED else 0):
        draft, before = polish(model, half, draft), draft
        progress()
        if draft is before:
            break
    return finished(model, teacher, draft, follow(model, teacher.cases, draft), detail)[0]


def _matched(model: Denoiser, table: Table, draft: Draft, cases: Cases, critic: Critic) -> Table:
    generator = torch.Generator().manual_seed(table.record["seed"])
    draft, adapter = match_data(model, cases[:-MATCH_HELD_OUT], draft, critic, generator)
    image, weights = draft.as_table()
    matched = replace(table, image=image, weights=weights, adapter=adapter)
    return nearer_to_data(model, table, matched, cases[-MATCH_HELD_OUT:], critic)


def _cases(
    model: Denoiser,
    seed: int,
    cond: Conditioning | None,
    uncond: Conditioning | None,
    guidance: float,
    batch_size: int,
    count: int,
) -> Cases:
    if model.shape is None:
        raise ValueError("the model has no shape: pass shape= to Denoiser")

    cond, uncond = checked_branches(model, count, cond, uncond, guidance)
    weight = model.first_weight()
    like = torch.empty(0) if weight is None else weight
    x_T = torch.empty(count, *model.shape, dtype=working_dtype(like), device=like.device)
    fill_normal(x_T, image_generators(SEED_OFFSET + seed, range(count), x_T.device))
    branches = repeated_rows(cond, count), uncond and repeated_rows(uncond, count)
    return Cases(x_T, *branches, guidance, batch_size)


@contextmanager
def _writer(
    out: Path, model: Denoiser, digest: str, counts: list[int], overwrite: bool
) -> Iterator[Callable[[list[Table]], None]]:
    """Reserves `out` for the whole fit, so that a second job is refused before it does any work."""
    remedy = "choose a new folder, or one that holds this model"
    if is_unused(out) or not ((out / MANIFEST).exists() or table_paths(out)):
        with new_folder(out, remedy) as draft:
            # A network that cannot be saved leaves its tables alone, for `load_tables`.
            whole = can_save(model)
            yield lambda new: write_model(model, draft) if whole else _write_tables(draft, new)
        return
    with locked(out):
        if (out / MANIFEST).exists() or can_save(model):
            owners = {model_digest(load(out))}
        else:
            owners = {read_table(path).model for path in table_paths(out)}
        if owners != {digest}:
            raise FileExistsError(f"{out} already exists; {remedy}")
        for path in (table_path(out, count) for count in counts):
            if path.exists() and not overwrite:
                raise FileExistsError(f"{path} already exists; pass --overwrite to replace it")
        yield partial(_write_tables, out)


def _write_tables(folder: Path, tables: list[Table]) -> None:
    for table in tables:
        write_table(table, folder)
