import argparse
from typing import Any

from .bench_report import add_report_options, print_machine
from .device import add_device_options, chosen_device

_PEERS = ("eager-nchw", "eager-channels-last", "compile")
_ROW = "{:<22}{:>10}{:>8}{:>10}"


def add_to(subjects: Any) -> None:
    parser = subjects.add_parser(
        "train",
        help="time a training step beside a plain diffusers loop, eager and compiled",
        description="Each loop takes at least 29 steps, and compiling can take minutes.",
    )
    add = parser.add_argument
    add("--preset", nargs="+", default=["tiny"], help="presets or configs (default: tiny)")
    add("--size", type=int, help="(default: the network's)")
    add("--batch-size", type=int, help="(default: the preset's; on a CPU 32, but 64 for tiny)")
    add("--precision", default="float32", help="float32 (default), bfloat16 or float16")
    add("--accumulate", type=int, help="turns a batch, for every loop")
    add("--compile", action="store_true", help="compile our loop too")
    add("--peers", nargs="+", choices=_PEERS, default=_PEERS, help="(default: all)")
    add("--seconds", type=float, default=20.0, help="timing for each preset (default: 20)")
    add_report_options(parser)
    add_device_options(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    from ..bench.machine import describe_machine
    from ..bench.train import case, measure
    from ..storage import write_json
    from ..training import tune_process

    tune_process()  # as `dualkern train` does; the peers gain from it too
    names = ("batch_size", "size", "precision", "accumulate", "compile")
    settings = {name: getattr(options, name) for name in names}
    with chosen_device(options) as device:
        report: dict[str, Any] = {"machine": describe_machine(device), "results": []}
        print_machine(report)
        for preset in options.preset:
            recipe = case(preset, device, **settings)
            result = measure(recipe, device, options.seconds, tuple(options.peers))
            print(_format(result), flush=True)
            report["results"].append(result)
            if options.json:
                write_json(options.json, report)


def _format(result: dict[str, Any]) -> str:
    rows = [
        _ROW.format(name, f"{speed:.2f}", f"{result['spread'][name]:.0%}", result["peak_mb"][name])
        for name, speed in result["images_per_second"].items()
    ]
    lines = [
        f"\n{result['preset']}, batch {result['batch_size']}, {result['precision']}",
        _ROW.format("loop", "images/s", "spread", "peak MB"),
        *rows,
        f"{result['times_fastest']:.2f}× the speed of {result['fastest_peer']} in "
        f"{result['memory_over_fastest']:.2f}× its memory: "
        f"target {'met' if result['target_met'] else 'MISSED'}",
    ]
    return "\n".join(lines)
