"""The arithmetic of layers, as pure functions of one example with its channels last.

The layers in `eqtrain.vision` hold the weights and call these functions. This is the only package
that may choose arithmetic by platform. Where XLA's own operation is slow on CPU, a named function
computes the same result in another way, and its docstring says why. Those forms are used on every
platform.

Nothing here is public.
"""
