"""Data sets that ship in a container, or in a layout of their own."""

from eqtrain.data.images.containers.finding import find, refusal

__all__ = ["find", "refusal"]
