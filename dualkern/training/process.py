import ctypes
import platform

import torch

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def claim_threads() -> None:
    """Has torch ask for only as many threads as OpenMP will give it.

    Its convolutions share out their work beforehand, and hang or go wrong if fewer threads come.
    """
    if not torch.backends.openmp.is_available():
        return
    openmp = ctypes.CDLL(torch._C.__file__)  # which finds the runtime that torch links
    openmp.omp_set_dynamic(0)
    most = openmp.omp_get_thread_limit() if openmp.omp_get_max_active_levels() else 1
    if torch.get_num_threads() > most:
        torch.set_num_threads(most)


def tune_process() -> None:
    """Settings that suit training but hold for a whole process, so `train` leaves them alone."""
    claim_threads()
    torch.backends.cudnn.benchmark = True  # every step has the same shapes
    # Or glibc hands back each step's memory, only to fault it in again for the next.
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, -1)
        mallopt(_M_MMAP_MAX, 0)
