import ctypes
import platform

import torch

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def tune_process() -> None:
    """Settings that suit training but hold for a whole process, so `train` leaves them alone."""
    torch.backends.cudnn.benchmark = True  # every step has the same shapes
    # Or glibc hands back each step's memory, only to fault it in again for the next.
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, -1)
        mallopt(_M_MMAP_MAX, 0)
