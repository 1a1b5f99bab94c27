"""Sources of examples for a `Loader`."""

import lazy_loader

# `__init__.pyi` lists the public names. Each is imported on first use, so that a `Loader` of arrays
# does not pay for the image readers.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
