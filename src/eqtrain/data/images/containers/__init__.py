"""Data sets that ship in a container, or in a layout of their own.

`finding` tells which format a path holds, and each format has a module. Those made of shards only
describe one `Shard`: `splits` sorts the files into splits, and `assembling` joins them
with the fields that `choosing` picks.
"""

from eqtrain.data.images.containers.finding import find
from eqtrain.data.images.containers.refusing import refusal

__all__ = ["find", "refusal"]
