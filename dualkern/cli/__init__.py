"""The `dualkern` command. Commands import torch only when they run, so --help is quick."""

import sys
from collections.abc import Sequence

from . import bench, doctor, eval, inspect, sample, train, tune, upgrade
from .errors import Parser, last_words, report, reserved_outputs


def main(arguments: Sequence[str] | None = None) -> int:
    parser = Parser(prog="dualkern", description="Fused kernels for dual-output diffusion.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (sample, train, upgrade, tune, eval, inspect, bench, doctor):
        command.add_to(commands)
    options = parser.parse_args(arguments)
    try:
        with reserved_outputs(options), last_words(options):
            return options.run(options) or 0
    except Exception as error:
        report(error, options)
        return 1
    except KeyboardInterrupt:
        print("dualkern: interrupted", file=sys.stderr)
        return 130
