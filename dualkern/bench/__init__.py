"""Cases, peers and timing, shared by `dualkern bench` and the pytest-benchmark suites."""
