"""The loops of `dualkern bench train`, for pytest-benchmark. Choose among them with -k."""

import pytest
import torch

from dualkern.bench import train
from dualkern.bench.timing import synchronize
from dualkern.training import tune_process

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.mark.parametrize("loop", [train.OURS, *train.PEERS])
@pytest.mark.parametrize("preset", ["tiny", "cifar10"])
def test_training_step(benchmark, preset, loop):
    tune_process()
    recipe = train.case(preset, DEVICE)
    step = train.builders(recipe, DEVICE)[loop]()

    def finished():
        step()
        synchronize(DEVICE)

    benchmark.group = f"training {preset}"
    benchmark.pedantic(finished, rounds=5, warmup_rounds=3)
    benchmark.extra_info["images_per_second"] = recipe.batch_size / benchmark.stats["median"]
