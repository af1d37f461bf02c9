"""The `dualkern` command. Commands import torch only when they run, so --help is quick."""

import argparse
import sys
from collections.abc import Sequence

from . import bench, doctor, eval, inspect, sample, train, tune, upgrade


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="dualkern", description="Fused kernels for dual-output diffusion."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (sample, train, upgrade, tune, eval, inspect, bench, doctor):
        command.add_to(commands)
    options = parser.parse_args(arguments)
    try:
        return options.run(options) or 0
    except (ValueError, TypeError, OSError, RuntimeError, FloatingPointError, MemoryError) as error:
        print(f"dualkern: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("dualkern: interrupted", file=sys.stderr)
        return 130
