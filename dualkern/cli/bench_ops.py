import argparse
import itertools
import re
from typing import Any

from .bench_report import add_report_options, print_machine
from .device import add_device_options, chosen_device

_ROW = "{:<19}{:<14}{:<14}{:<9}{:>10}{:>7}{:>11}{:>7}{:>11}{:>7}{:>10}{:>7}{:>11}{:>7}  {}"
_HEADER = _ROW.format(
    *("op", "shape", "layout", "dtype", "ours µs", "GB/s", "eager µs", "GB/s", "compile µs"),
    *("GB/s", "copy µs", "GB/s", "× compile", "÷ copy", "target"),
)


def add_to(subjects: Any) -> None:
    parser = subjects.add_parser(
        "ops",
        help="time the ops beside eager torch, torch.compile and a copy",
        description="Each case is compiled by torch.compile, so the whole grid takes minutes.",
    )
    parser.add_argument("--op", nargs="+", help="dual_step, dual_loss+backward, ... (default: all)")
    parser.add_argument("--shape", nargs="+", type=_shape, help="such as 16x4x64x64")
    parser.add_argument("--layout", nargs="+", choices=["nchw", "channels_last"])
    parser.add_argument("--dtype", nargs="+", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--seconds", type=float, default=1.0, help="timing for each case")
    add_report_options(parser)
    add_device_options(parser)
    parser.set_defaults(run=run)


def _shape(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"([1-9]\d*x){3}[1-9]\d*", text):
        raise argparse.ArgumentTypeError(f"expected BxCxHxW, such as 16x4x64x64; got {text}")
    return tuple(map(int, text.split("x")))


def run(options: argparse.Namespace) -> None:
    from ..bench import cases
    from ..bench.machine import describe_machine
    from ..bench.ops import measure
    from ..storage import write_json

    if unknown := set(options.op or ()) - set(cases.OPS):
        raise ValueError(f"op must be one of {', '.join(cases.OPS)}; got {min(unknown)!r}")
    with chosen_device(options) as device:
        report: dict[str, Any] = {"machine": describe_machine(device), "results": []}
        print_machine(report)
        print(_HEADER)
        for values in itertools.product(
            options.op or cases.OPS,
            options.shape or cases.SHAPES,
            options.layout or cases.LAYOUTS,
            options.dtype or cases.DTYPES,
        ):
            result = measure(cases.Case(*values), device, options.seconds)
            print(_format(result), flush=True)
            report["results"].append(result)
            if options.json:
                write_json(options.json, report)
    met = [result["target_met"] for result in report["results"]]
    print(f"{sum(met)} of {len(met)} cases meet the target.")


def _format(result: dict[str, Any]) -> str:
    speeds = (f"{result[unit][name]:.1f}" for name in result["us"] for unit in ("us", "gb_per_s"))
    return _ROW.format(
        *(result["op"], "x".join(map(str, result["shape"])), result["layout"], result["dtype"]),
        *speeds,
        *(f"{result['times_compile']:.2f}", f"{result['over_copy']:.2f}"),
        "met" if result["target_met"] else "MISSED",
    )
