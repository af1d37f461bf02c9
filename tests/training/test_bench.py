import argparse
import json
from pathlib import Path

import numpy as np
import pytest
import torch

from dualkern.bench import train
from dualkern.cli import bench_train


def test_the_report_has_speed_memory_and_the_ratio(capsys):
    parser = argparse.ArgumentParser()
    bench_train.add_to(parser.add_subparsers())
    words = "train --preset net.json --batch-size 2 --peers eager-nchw --seconds 0.01 --json a.json"
    options = parser.parse_args(words.split())
    options.run(options)
    (result,) = json.loads(Path("a.json").read_text())["results"]
    ours, theirs = result["images_per_second"].values()
    assert result["times_fastest"] == pytest.approx(ours / theirs, abs=0.01)
    # The weights, their gradients, Adam's two moments and the average.
    weights = sum(x.nbytes for x in train.build_unet("net.json", 3, 7).parameters())
    assert min(result["peak_mb"].values()) > 5 * weights / 1e6
    assert "× the speed of eager-nchw" in capsys.readouterr().out
    assert bench_train._PEERS == train.PEERS


def test_the_plain_loop_learns_as_ours_does():
    device = torch.device("cpu")
    build = train.builders(train.case("net.json", device, 16, learning_rate=1e-2, warmup=0), device)
    torch.manual_seed(0)
    curves = [[step().item() for _ in range(40)] for step in (build[x]() for x in list(build)[:2])]
    ours, theirs = (np.mean(curve[-10:]) for curve in curves)
    assert ours == pytest.approx(theirs, rel=0.15) and ours < 0.6 * curves[0][0]
