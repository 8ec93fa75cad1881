import ctypes
import mmap
import os


def make_unreadable(mapped):
    """Put an empty file behind a tensor. To read it then fails as it does when a disk has."""
    map_fixed = 0x10
    place = ctypes.c_void_p(mapped.data_ptr()), ctypes.c_size_t(mapped.nbytes)
    with os.fdopen(os.memfd_create("unreadable")) as empty:
        ctypes.CDLL(None).mmap(*place, mmap.PROT_READ, mmap.MAP_SHARED | map_fixed, empty.fileno(), ctypes.c_long(0))
