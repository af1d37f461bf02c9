"""The cases of `dualkern bench ops`, for pytest-benchmark. Choose among them with -k."""

import itertools
from functools import lru_cache

import pytest

from dualkern.bench import cases
from dualkern.bench.timing import synchronize

GRID = itertools.product(cases.OPS, cases.SHAPES, cases.LAYOUTS, cases.DTYPES)
variants_of = lru_cache(maxsize=1)(cases.variants)


@pytest.mark.parametrize(
    ("case", "variant"),
    list(itertools.product(map(cases.Case._make, GRID), cases.VARIANTS)),
    ids=str,
)
def test_op(benchmark, device, case, variant):
    call = variants_of(case, device)[variant]

    def finished():
        call()
        synchronize(device)

    finished()  # compiles
    benchmark.group = str(case)
    benchmark(finished)
    benchmark.extra_info["gb_per_s"] = case.bytes_moved() / benchmark.stats["median"] / 1e9
