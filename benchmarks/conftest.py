import pytest
import torch


@pytest.fixture
def device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def pytest_terminal_summary(terminalreporter):
    """pytest-benchmark's own table has no column for bandwidth."""
    for result in terminalreporter.config._benchmarksession.benchmarks:
        if "gb_per_s" in result.extra_info:
            terminalreporter.write_line(
                f"{result.extra_info['gb_per_s']:8.1f} GB/s  {result.param}"
            )
