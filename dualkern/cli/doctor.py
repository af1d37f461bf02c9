import argparse
from typing import Any


def add_to(commands: Any) -> None:
    parser = commands.add_parser("doctor", help="show the backends, and check each against float64")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    from ..bench.machine import describe_machine
    from ..doctor import examine

    findings = examine()
    for device in dict.fromkeys(finding.device for finding in findings):
        print(", ".join(f"{name}: {value}" for name, value in describe_machine(device).items()))
    for finding in findings:
        errors = ", ".join(
            f"{str(dtype).removeprefix('torch.')} {error:.1e}"
            for dtype, error in finding.errors.items()
        )
        state = f"FAILED: {finding.fault}" if finding.fault else "ok"
        default = f", the default on {finding.device.type}" if finding.default else ""
        summary = f"{state}{default}" + (f"; error against float64: {errors}" if errors else "")
        print(
            f"  {finding.backend:<10}", f"absent: {finding.absence}" if finding.absence else summary
        )
    return int(any(finding.fault for finding in findings))
