from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType


@contextmanager
def errors_only(logging: ModuleType) -> Iterator[None]:
    """Holds back a Hugging Face library's warnings, where we report what matters ourselves."""
    before = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(before)
