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

BASE, STEPS, SCREENING_SEED, DATA_NUM = "google/ddpm-cifar10-32", (3, 5, 10), 1, 2000
DUAL, CONTROL, PEER = "dual, tuned", "ε only, tuned", "best diffusers scheduler"

# What was tried at each number of steps, and on how many samples. The first, which was the
# best or level with it, is the one compared.
SCREENED: dict[int, tuple[int, list[tuple[Any, ...]]]] = {
    6: (
        48,
        [
            *[("UniPC", s) for s in ("leading", "linspace", "trailing", "karras", "exponential")],
            *[("UniPC", "beta"), ("UniPC", "leading", 3), ("UniPC", "leading", 2, False)],
            *[("DPM-Solver++", "leading"), ("DPM-Solver++", "karras")],
            *[("DEIS", "leading", 2, False), ("DDIM", "leading")],
        ],
    ),
    10: (
        32,
        [
            *[("UniPC", s) for s in ("karras", "leading", "exponential")],
            *[("UniPC", "leading", 3), ("UniPC", "karras", 2, False), ("DPM-Solver++", "karras")],
            *[("DEIS", "karras", 2, False), ("DDIM", "leading")],
        ],
    ),
    20: (32, [("UniPC", "karras"), ("UniPC", "leading"), ("DPM-Solver++", "karras")]),
}


def screening_rows(base: dk.Denoiser) -> list[tuple[Row, int]]:
    rows = [(peer_row(base, n, *p), num) for n, (num, peers) in SCREENED.items() for p in peers]
    ours = [our_row(f"{name} tapered", base, 6, name) for name in ("unipc", "dpmpp-2m")]
    return rows + [(row, SCREENED[6][0]) for row in ours]


def draw(rows: list[dict[str, Any]], path: Path) -> None:
    figure = Figure((9, 6.4), layout="constrained")
    costs = {"steps": "network evaluations", "seconds": "CPU seconds an image, one thread"}
    for name, line in zip(EXTRACTORS, figure.subplots(2, 2, sharey="row"), strict=True):
        for (cost, label), axes in zip(costs.items(), line, strict=True):
            for series in (DUAL, CONTROL, PEER):
                x, kid, error = zip(
                    *(
                        (r[cost], r[name]["kid"], r[name]["error"])
                        for r in rows
                        if r["series"] == series
                    ),
                    strict=True,
                )
                axes.errorbar(x, kid, error, marker="o", capsize=3, label=series)
            axes.set(xlabel=label, xlim=(0, None))
            axes.grid(alpha=0.3)
        line[0].set(ylabel=f"KID × 1000, {name}", ylim=(0, None), xticks=[3, 5, 6, 10, 20])
    figure.axes[0].legend()
    figure.suptitle(f"CIFAR-10: {rows[0]['num']} samples a point, ± one standard error")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("data", type=Path, help="CIFAR-10's test images, as JPEG files")
    add("control", help=f"{BASE}, tuned for the same steps")
    add("--work", type=Path, required=True, help="keeps the samples, and gets the results")
    add("--num", type=int, default=512)
    add("--seed", type=int, default=2027)
    options = parser.parse_args()
    torch.set_num_threads(1)

    base, dual, control = map(dk.load, (BASE, "cifar10", options.control))
    scorer = Scorer(options.work, options.data, DATA_NUM, list(EXTRACTORS), jpeg=True)
    triples = [
        (
            our_row(DUAL, dual, steps, "tuned"),
            our_row(CONTROL, control, steps, "tuned"),
            peer_row(base, 2 * steps, *SCREENED[2 * steps][1][0])._replace(series=PEER),
        )
        for steps in STEPS
    ]
    rows = [scorer.score(row, options.num, options.seed) for triple in triples for row in triple]
    result: dict[str, Any] = {
        **{"format_version": 1, "machine": describe_machine(torch.device("cpu")), **scorer.record},
        "rows": rows,
        "differences": [
            scorer.difference(ours, other, options.seed)
            for ours, *others in triples
            for other in others
        ],
        "screening": [scorer.score(row, num, SCREENING_SEED) for row, num in screening_rows(base)],
    }
    for row in result["screening"]:
        del row["seconds"]  # too few batches to time
    write_json(options.work / "few-steps-cifar10.json", result)
    draw(rows, options.work / "few-steps.png")


if __name__ == "__main__":
    main()
