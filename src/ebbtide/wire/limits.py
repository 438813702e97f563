import contextlib
import resource

# A head needs a file for each node and client; a node needs five for each worker.
_WANTED_FILES = 65_536


def raise_file_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    most = _WANTED_FILES if hard == resource.RLIM_INFINITY else min(hard, _WANTED_FILES)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, most), hard))


def keep_freed_memory() -> None:
    """Have buffers of up to 4 MiB use the same pages again, here and in forked children.

    glibc gives such pages back at once until it has seen a larger block freed.
    """
    bytes(4 * 1024 * 1024)
