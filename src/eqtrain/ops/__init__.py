"""Operations on one example, for models that are large or that train on long sequences.

They work inside a step, under any layout and precision, and outside one too.

The package also holds, privately, the arithmetic of the layers in `eqtrain.vision`. It is the only
one that may choose arithmetic by platform. Where XLA's own operation is slow on a platform, a named
function computes the same result in another way, and its docstring says why.
"""

import lazy_loader

# The public names are listed in `__init__.pyi`. Each is imported on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
