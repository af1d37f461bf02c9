"""The report that each subject of `dualkern bench` prints and may write."""

import argparse
from pathlib import Path
from typing import Any


def add_report_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument("--overwrite", action="store_true", help="replace FILE if it exists")


def print_machine(report: dict[str, Any]) -> None:
    print(", ".join(f"{name}: {value}" for name, value in report["machine"].items()))
