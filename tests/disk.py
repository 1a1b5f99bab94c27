import contextlib
import resource
import sys


@contextlib.contextmanager
def full_beyond(size):
    """A limit on the size of files fails writes as a full disk does, and needs no privileges."""
    limits, usual = resource.getrlimit(resource.RLIMIT_FSIZE), sys.dont_write_bytecode
    sys.dont_write_bytecode = True  # Python would keep a truncated .pyc file.
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        sys.dont_write_bytecode = usual
