"""The loops of `dualkern bench train`, for pytest-benchmark. Choose among them with -k."""

import pytest

from dualkern.bench import train
from dualkern.bench.timing import synchronize
from dualkern.training import tune_process


@pytest.mark.parametrize("loop", [train.OURS, *train.PEERS])
@pytest.mark.parametrize("preset", ["tiny", "cifar10"])
def test_training_step(benchmark, device, preset, loop):
    tune_process()
    recipe = train.case(preset, device)
    step = train.builders(recipe, device)[loop]()

    def finished():
        step()
        synchronize(device)

    benchmark.group = f"training {preset}"
    benchmark.pedantic(finished, rounds=5, warmup_rounds=3)
    benchmark.extra_info["images_per_second"] = recipe.batch_size / benchmark.stats["median"]
