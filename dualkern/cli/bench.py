from typing import Any

from . import bench_ops, bench_sample, bench_train


def add_to(commands: Any) -> None:
    parser = commands.add_parser("bench", help="measure speed")
    subjects = parser.add_subparsers(required=True, metavar="SUBJECT")
    for subject in (bench_ops, bench_sample, bench_train):
        subject.add_to(subjects)
