import argparse
import re
import sys
from typing import Any

from .bench_report import add_report_options, print_machine
from .device import add_device_options, chosen_device

_GAINS = {"unfused": "fusion", "no-graph": "the CUDA graph"}


def add_to(subjects: Any) -> None:
    parser = subjects.add_parser(
        "sample",
        help="time sampling beside diffusers, torch.compile and OpenVINO",
        description="Every row samples by DDIM, with the same weights and the same noise.",
    )
    add = parser.add_argument
    add(
        "model",
        nargs="?",
        default="google/ddpm-cifar10-32",
        metavar="MODEL",
        help="a model, or a training preset with random weights (default: %(default)s)",
    )
    add("--batch-size", nargs="+", type=int, default=[16], help="1 is timed too (default: 16)")
    add("--size", type=_size, help="such as 64 or 48x80 (default: the model's own)")
    add("--steps", type=int, help="network calls an image (default: 4, and 20 on CUDA)")
    add("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    add(
        "--peers",
        nargs="*",
        help="beside eager: channels-last, compile, and openvino on a CPU or "
        "loop-graph and max-autotune on CUDA (default: all)",
    )
    add("--seconds", type=float, default=180.0, help="for set-up and timing (default: 180)")
    add_report_options(parser)
    add_device_options(parser)
    parser.set_defaults(run=run)


def _size(text: str) -> tuple[int, int]:
    if not (sides := re.fullmatch(r"([1-9]\d*)(?:x([1-9]\d*))?", text)):
        raise argparse.ArgumentTypeError(f"expected a side or HxW, such as 48x80; got {text}")
    return int(sides[1]), int(sides[2] or sides[1])


def run(options: argparse.Namespace) -> None:
    import torch

    from ..bench.sample import measure
    from ..storage import write_json

    with chosen_device(options) as device:
        usual_steps = 20 if device.type == "cuda" else 4
        report = measure(
            *(options.model, options.batch_size, getattr(torch, options.dtype)),
            *(options.peers, options.seconds),
            steps=usual_steps if options.steps is None else options.steps,
            size=options.size,
            device=device,
            announce=lambda stage: print(f"{stage} ...", file=sys.stderr),
        )
    _print(report)
    if options.json:
        write_json(options.json, report)


def _print(report: dict[str, Any]) -> None:
    rows, leads = report["rows"], report["against_fastest_peer"]
    print_machine(report)
    print(
        f"{report['model']}, {'x'.join(map(str, report['shape']))}, {report['dtype']}, "
        f"{report['steps']} steps; medians of {report['rounds']} turns ± interquartile range"
    )
    line = "{:<20}" + "{:>18}" * len(leads) + "{:>12}{:>10}{:>9}{:>12}{:>12}{:>13}"
    columns = "latency ms", "set-up s", "peak MB", "working MB", "net error", "image error"
    print(line.format("", *(f"images/s at {size}" for size in leads), *columns))
    for name, row in rows.items():
        speeds = (f"{row['images_per_s'][n]:.2f} ±{row['spread'][n]:4.0%}" for n in leads)
        working = "-" if row["working_mb"] is None else f"{row['working_mb']:.0f}"
        costs = f"{row['latency_ms']:.1f}", f"{row['set_up_s']:.1f}", f"{row['peak_mb']:.0f}"
        errors = f"{row['network_error']:.1e}", f"{row['image_error']:.1e}"
        print(line.format(name, *speeds, *costs, working, *errors))
    for name, reason in report["skipped"].items():
        print(f"{name:<20}skipped: {reason}")
    for size, lead in leads.items():
        speed = {name: row["images_per_s"][size] for name, row in rows.items()}
        gains = [
            f"{cause} gains {speed['dualkern'] / speed[f'dualkern-{without}']:.2f}×"
            for without, cause in _GAINS.items()
            if f"dualkern-{without}" in speed
        ]
        ratio = f"{lead['ratio']:.2f}× the fastest peer timed ({lead['peer']})"
        print(f"Batch {size}: {'; '.join([ratio, *gains])}")
