"""`cifar10` at 3, 5 and 10 steps against diffusers' schedulers at twice as many."""

import argparse
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure

import dualkern as dk
from dualkern.bench.machine import describe_machine
from dualkern.storage import write_json

from .peers import peer_row
from .rows import EXTRACTORS, Row, Scorer, our_row

BASE, STEPS, DATA_NUM = "google/ddpm-cifar10-32", (3, 5, 10), 4000
SCREENING_SEED, SCREENING_DATA_NUM, SCREENING_EXTRACTORS = 1, 2000, ("inception", "dinov2")
DUAL, CONTROL, NO_DATA = "cifar10", "ε only, tuned alike", "dual, tuned without data"

# At each number of steps: the best on either extractor in the screening.
PEERS: dict[int, list[tuple[Any, ...]]] = {
    6: [("UniPC", "leading", 3)],
    10: [("UniPC", "karras", 3), ("UniPC", "leading", 3)],
    20: [("UniPC", "karras"), ("UniPC", "leading", 3)],
}
# Steps, samples and settings: a wide round, and then a closer look at its leaders.
SCREENED: list[tuple[int, int, list[tuple[Any, ...]]]] = [
    (6, 48, [("UniPC", s) for s in ("leading", "linspace", "trailing", "karras", "exponential")]),
    (6, 48, [("UniPC", "beta"), ("UniPC", "leading", 3), ("UniPC", "leading", 2, False)]),
    (6, 48, [("DPM-Solver++", "leading"), ("DPM-Solver++", "karras")]),
    (6, 48, [("DEIS", "leading", 2, False), ("DDIM", "leading")]),
    (10, 32, [("UniPC", s) for s in ("karras", "leading", "exponential")]),
    (10, 32, [("UniPC", "leading", 3), ("UniPC", "karras", 2, False), ("DPM-Solver++", "karras")]),
    (10, 32, [("DEIS", "karras", 2, False), ("DDIM", "leading")]),
    (20, 32, [("UniPC", "karras"), ("UniPC", "leading"), ("DPM-Solver++", "karras")]),
    (6, 192, [("UniPC", "leading"), *PEERS[6]]),
    (10, 128, [("UniPC", "karras"), *PEERS[10]]),
    (20, 96, [("UniPC", "karras", 3), *PEERS[20]]),
]


def screening(base: dk.Denoiser, work: Path, data: Path) -> list[dict[str, Any]]:
    scorer = Scorer(work, data, SCREENING_DATA_NUM, SCREENING_EXTRACTORS, jpeg=True)
    rows = [(peer_row(base, steps, *p), num) for steps, num, peers in SCREENED for p in peers]
    rows += [(our_row(f"{name} tapered", base, 6, name), 48) for name in ("unipc", "dpmpp-2m")]
    scores = [scorer.score(row, num, SCREENING_SEED) for row, num in rows]
    for score in scores:
        del score["seconds"]  # too few batches to time
    return scores


def draw(rows: list[dict[str, Any]], path: Path) -> None:
    figure = Figure((11, 6.4), layout="constrained")
    costs = {"steps": "network evaluations", "seconds": "CPU seconds an image, one thread"}
    for name, column in zip(EXTRACTORS, figure.subplots(2, len(EXTRACTORS)).T, strict=True):
        lines = {label: [r for r in rows if r["series"] == label] for label in (DUAL, CONTROL)}
        peers = [row for row in rows if "scheduler" in row["settings"]]
        lines["best diffusers scheduler"] = [
            min((r for r in peers if r["steps"] == steps), key=lambda r: r[name]["kid"])
            for steps in PEERS
        ]
        for (cost, label), axes in zip(costs.items(), column, strict=True):
            for series, line in lines.items():
                points = ((r[cost], r[name]["kid"], r[name]["error"]) for r in line)
                axes.errorbar(*zip(*points, strict=True), marker="o", capsize=3, label=series)
            axes.set(xlabel=label, ylabel="KID × 1000", xlim=(0, None), ylim=(0, None))
            axes.grid(alpha=0.3)
        column[0].set(title=name, xticks=sorted({*STEPS, *PEERS}))
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.suptitle(f"CIFAR-10: {rows[0]['num']} samples a point, ± one standard error")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("data", type=Path, help="CIFAR-10's test images, as JPEG files")
    add("control", help=f"{BASE}, tuned as `cifar10` was")
    add("no_data", help="`cifar10`, tuned without data")
    add("--work", type=Path, required=True, help="keeps the samples, and gets the results")
    add("--num", type=int, default=1024)
    add("--seed", type=int, default=2028)
    options = parser.parse_args()
    torch.set_num_threads(1)

    names = BASE, "cifar10", options.control, options.no_data
    (base, dual, control, no_data), num, seed = map(dk.load, names), options.num, options.seed
    scorer = Scorer(options.work, options.data, DATA_NUM, list(EXTRACTORS), jpeg=True)
    rows, differences = [], []
    for steps in STEPS:
        ours = our_row(DUAL, dual, steps, "tuned")
        others: list[Row] = [our_row(CONTROL, control, steps, "tuned")]
        others += [peer_row(base, 2 * steps, *peer) for peer in PEERS[2 * steps]]
        rows += [scorer.score(row, num, seed) for row in (ours, *others)]
        rows.append(scorer.score(our_row(NO_DATA, no_data, steps, "tuned"), num // 4, seed))
        differences += [scorer.difference(ours, other, seed) for other in others]
    result = {
        **{"format_version": 1, "machine": describe_machine(torch.device("cpu")), **scorer.record},
        **{"rows": rows, "differences": differences},
        "screening": screening(base, options.work, options.data),
    }
    write_json(options.work / "few-steps-cifar10.json", result)
    draw(rows, options.work / "few-steps.png")


if __name__ == "__main__":
    main()
