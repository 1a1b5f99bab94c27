"""The bytes that a device sends to others while it runs a compiled program."""

import collections
import math
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from eqtrain.plans.hlo import Computation, Instruction, Module, Value

# What one of `n` devices in a ring sends, as a multiple of its own operand.
_SHARE: dict[str, Callable[[int], float]] = {
    "all-gather": lambda n: n - 1,
    "reduce-scatter": lambda n: (n - 1) / n,
    "all-reduce": lambda n: 2 * (n - 1) / n,
    "all-to-all": lambda n: (n - 1) / n,
    "ragged-all-to-all": lambda n: (n - 1) / n,
    "collective-permute": lambda n: 1,
    "collective-broadcast": lambda n: 1,
}


class Traffic(NamedTuple):
    sent: dict[str, int]
    """The bytes by kind of collective. Kinds that send nothing are left out."""
    open_loops: int
    """How many loops with collectives were counted once, because their data decides their trips."""


def count_traffic(text: str, devices: int) -> Traffic:
    """The traffic of the program with this text. A conditional counts by its costliest branch."""
    counter = _Counter(Module(text), devices)
    sent = counter.of_computation(counter.module.entry, [])
    return Traffic({kind: round(sent[kind]) for kind in _SHARE if sent[kind]}, counter.open_loops)


class _Counter:
    def __init__(self, module: Module, devices: int) -> None:
        self.module = module
        self.open_loops = 0
        self._devices = devices

    def of_computation(
        self, computation: Computation, parameters: list[Value]
    ) -> collections.Counter[str]:
        sent = collections.Counter[str]()
        fused_channels = set()
        for instruction in computation.instructions.values():
            if instruction.opcode == "while":
                start = self.module.evaluate(computation, instruction.operands[0], parameters)
                sent.update(self._of_loop(instruction, start))
            elif instruction.opcode == "conditional":
                names = re.findall(r"%([\w.-]+)", instruction.attributes.partition("metadata=")[0])
                branches = (self.module.computations.get(name, Computation()) for name in names)
                sent.update(max((self.of_computation(x, []) for x in branches), key=_total))
            elif instruction.opcode == "call":
                given = [
                    self.module.evaluate(computation, x, parameters) for x in instruction.operands
                ]
                sent.update(self.of_computation(self.module.called(instruction, "to_apply"), given))
            elif instruction.opcode in ("fusion", "async-start"):
                # A TPU spreads a collective over several fusions, each of which shows all of it.
                for channel, kind, size in self._inside(instruction):
                    if instruction.opcode != "fusion" or channel not in fused_channels:
                        sent[kind] += size  # pyright: ignore[reportArgumentType]
                    fused_channels.add(channel)
            elif kind := _kind(instruction):
                sent[kind] += self._bytes(kind, instruction, computation)  # pyright: ignore[reportArgumentType]
        return sent

    def _of_loop(self, loop: Instruction, start: Value) -> dict[str, int]:
        body = self.module.called(loop, "body")
        once = self.of_computation(body, [self.module.invariants(loop, start)])
        trips = self.module.trips(loop, start) if once else 0
        if trips is None:
            self.open_loops += 1
            return once
        return {kind: trips * size for kind, size in once.items()}

    def _inside(self, caller: Instruction) -> Iterator[tuple[str, str, float]]:
        """The channel, the kind and the bytes of each collective that `caller` wraps."""
        computation = self.module.called(caller, "calls")
        for instruction in computation.instructions.values():
            if instruction.opcode == "fusion":
                yield from self._inside(instruction)
            elif kind := _kind(instruction):
                # A TPU writes a reduce-scatter as an all-reduce and a slice, in one fusion.
                if caller.attribute("calls").startswith("all-reduce-scatter"):
                    kind = "reduce-scatter" if kind == "all-reduce" else kind
                chain = re.findall(r'chain_id="(\d+)"', instruction.attributes)
                channel = f"{instruction.attribute('channel_id')} {chain or id(instruction)}"
                yield channel, kind, self._bytes(kind, instruction, computation)

    def _bytes(self, kind: str, collective: Instruction, computation: Computation) -> float:
        size = sum(computation.instructions[name].bytes for name in collective.operands)
        return size * _SHARE[kind](_group_size(collective.attributes) or self._devices)


def _kind(instruction: Instruction) -> str | None:
    kind = instruction.opcode.removesuffix("-start")
    return kind if kind in _SHARE else None


def _total(sent: collections.Counter[str]) -> int:
    return sent.total()


def _group_size(attributes: str) -> int | None:
    """How many devices take part in a collective together, or `None` for all of them."""
    groups = attributes.partition("replica_groups=")[2]
    if listed := re.match(r"\{\{([\d,]+)\}", groups):  # {{0,1},{2,3}}
        return listed[1].count(",") + 1
    if tiled := re.match(r"\[\d+,(\d+)\]<=", groups):  # [2,4]<=[8]
        return int(tiled[1])
    if named := re.match(r"mesh\[(.*?)\].*?\{(.*?)\}", groups):  # mesh['a'=2,'b'=4] {'b':(1)2}
        sizes = dict(re.findall(r"'(\w+)'=(\d+)", named[1]))
        axes = re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", named[2])
        return math.prod(int(part or sizes[axis]) for axis, part in axes)
    return None
