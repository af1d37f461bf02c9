"""The paper's comparison of ε, x0 and dual models, and the default model's solvers."""

import argparse
from pathlib import Path

import torch

import dualkern as dk
from dualkern.bench.machine import describe_machine
from dualkern.storage import write_json

from .rows import Scorer, our_row

DATA_NUM, PREDICTIONS = 2000, ("dual", "epsilon", "sample")
RIVALS = [
    ("dpmpp-2m", "tapered"),
    ("ddim", "trailing"),
    ("unipc", "trailing"),
    ("unipc", "leading"),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("data", type=Path, help="Fashion-MNIST's test images")
    add("models", type=Path, help=f"a folder with runs named {', '.join(PREDICTIONS)}")
    add("--work", type=Path, required=True, help="keeps the samples, and gets the results")
    add("--num", type=int, default=256)
    add("--seed", type=int, default=2027)
    options = parser.parse_args()
    torch.set_num_threads(1)

    default, models = dk.load(), {name: dk.load(options.models / name) for name in PREDICTIONS}
    # The first row of a group is compared with each of the others.
    groups = [
        [our_row(name, model, steps, "ddim", "trailing") for name, model in models.items()]
        for steps in (5, 10, 20, 50)
    ]
    for steps in (3, 5, 10):
        solvers = [("unipc", "tapered"), *RIVALS * (steps == 5)]
        rows = [our_row(f"default, {' '.join(pair)}", default, steps, *pair) for pair in solvers]
        groups.append([*rows, our_row("default, tuned", default, steps, "tuned")])
    groups.append([our_row("default, unipc tapered", default, 32)])  # what the tables follow

    scorer = Scorer(options.work, options.data, DATA_NUM, ["dinov2"], jpeg=False)
    result = {
        **{"format_version": 1, "machine": describe_machine(torch.device("cpu")), **scorer.record},
        "rows": [scorer.score(row, options.num, options.seed) for rows in groups for row in rows],
        "differences": [
            scorer.difference(first, other, options.seed)
            for first, *others in groups
            for other in others
        ],
    }
    write_json(options.work / "few-steps-fashion-mnist.json", result)


if __name__ == "__main__":
    main()
