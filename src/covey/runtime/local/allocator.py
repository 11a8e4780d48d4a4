"""Settings of glibc's allocator, which holds the arrays of NumPy, XLA and PyTorch alike."""

import ctypes
import platform

_M_TOP_PAD, _M_MMAP_THRESHOLD = -2, -3
_HEAP_BYTES = 64 << 20  # a thread's memory grows by heaps of this size
_OWN_MAPPING = 32 << 20  # the most to which glibc would raise this threshold by itself


def prepare() -> None:
    """Called before a stage is compiled.

    glibc keeps what one thread has freed, such as the arrays that a ClientData was made from, out
    of reach of the others. The compiler's memory would come on top of that, so it is released.

    glibc also releases a worker's memory after each step or client, and the next one then waits for
    the system to map it again, page by page. From now on each thread keeps a heap to spare.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.malloc_trim(0)
        libc.mallopt(_M_TOP_PAD, _HEAP_BYTES)
        libc.mallopt(_M_MMAP_THRESHOLD, _OWN_MAPPING)
