"""The report that each subject of `dualkern bench` prints and may write."""

import argparse
from pathlib import Path
from typing import Any


def add_report_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument("--overwrite", action="store_true", help="replace FILE if it exists")


def check_report_file(options: argparse.Namespace) -> None:
    from ..storage import require_unused

    if options.json and not options.overwrite:
        require_unused(options.json, "pass --overwrite to replace it")


def print_machine(report: dict[str, Any]) -> None:
    print(", ".join(f"{name}: {value}" for name, value in report["machine"].items()))
