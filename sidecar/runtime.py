"""Sets the interpreter and the allocator up for a process that passes large buffers along."""

import ctypes
import gc

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def tune() -> None:
    # By default glibc gives each tensor's memory back to the kernel, and the next one pays a
    # page fault for every 4 KiB. Other C libraries have no such call, or ignore it.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 16 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 64 * 2**20)
    gc.freeze()  # What has been imported stays, and need not be searched for cycles.
