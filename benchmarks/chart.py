"""Draws a report of `dualkern bench sample`: python benchmarks/chart.py REPORT.json PICTURE.png"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

report = json.loads(Path(sys.argv[1]).read_text())
rows, sizes = report["rows"], list(report["against_fastest_peer"])
names = sorted(rows, key=lambda name: rows[name]["images_per_s"][sizes[0]])
figure = Figure((4.5 * len(sizes), 3), layout="constrained")
for axes, size in zip(
    figure.subplots(1, len(sizes), squeeze=False, sharey=True)[0], sizes, strict=True
):
    speeds = [rows[name]["images_per_s"][size] for name in names]
    spreads = [v * rows[name]["spread"][size] / 2 for name, v in zip(names, speeds, strict=True)]
    colours = ["C0" if name == "dualkern" else "0.7" for name in names]
    axes.bar_label(axes.barh(names, speeds, xerr=spreads, color=colours), fmt="%.1f", padding=3)
    axes.set(title=f"Batch {size}", xlabel=f"images a second, at {report['steps']} steps")
    axes.margins(x=0.12)
figure.suptitle(f"{report['model']}, {report['dtype']}, {report['machine']['device']}")
figure.savefig(sys.argv[2], dpi=100)
