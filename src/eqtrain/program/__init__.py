"""`TrainConfig`, and the groups of options from which whole programs are made.

These modules import JAX only inside functions, so that a program's `--help` is quick.
"""
