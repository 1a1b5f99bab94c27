"""Reading the text of a compiled program: its instructions, and how often its loops run."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable
from typing import Any, TypeAlias

_HEADER = re.compile(r"(ENTRY )?%(\S+) \(.*\{")
_INSTRUCTION = re.compile(r"\s+(ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\(([^)]*)\)(.*)")
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")

Value: TypeAlias = int | Callable[[int], Any] | None
"""What is known of a result before the program runs: an integer, nothing, or for a tuple a
function from an index to the value of that element."""


@dataclasses.dataclass(frozen=True)
class Instruction:
    shape: str
    opcode: str
    arguments: str
    attributes: str

    @property
    def operands(self) -> list[str]:
        return re.findall(r"%([\w.-]+)", self.arguments)

    @property
    def bytes(self) -> int:
        """The size of its result."""
        return sum(
            math.prod(int(size) for size in sizes.split(",") if size) * int(bits or 8) // 8
            for _, bits, sizes in _ARRAY.findall(self.shape)
        )

    def attribute(self, name: str) -> str:
        """The value of a simple attribute, such as `body` or `index`, or else `""`."""
        found = re.search(rf"\b{name}=%?([\w.-]+)", self.attributes)
        return found[1] if found else ""


@dataclasses.dataclass
class Computation:
    instructions: dict[str, Instruction] = dataclasses.field(default_factory=dict)
    root: str = ""


class Module:
    """The computations of a program by name, from `Compiled.as_text()`."""

    def __init__(self, text: str) -> None:
        self.computations: dict[str, Computation] = {}
        current = self.entry = Computation()
        for line in text.splitlines():
            if header := _HEADER.fullmatch(line):
                current = self.computations[header[2]] = Computation()
                self.entry = current if header[1] else self.entry
            elif found := _INSTRUCTION.fullmatch(line):
                is_root, name, *parts = found.groups()
                current.instructions[name] = Instruction(*parts)
                current.root = name if is_root else current.root

    def called(self, instruction: Instruction, role: str) -> Computation:
        return self.computations[instruction.attribute(role)]

    def trips(self, loop: Instruction, start: Value) -> int | None:
        """How often a `while` runs from the tuple `start`, or `None` if its data decides that.

        The TPU compiler does not note this, so it is worked out from the loop's counter.
        """
        if noted := re.search(r'"known_trip_count":\{"n":"(\d+)"', loop.attributes):
            return int(noted[1])
        condition = self.called(loop, "condition")
        first, end = self._counter_and_limit(condition, [start])
        second, _ = self._counter_and_limit(condition, [self._after_one_trip(loop, start)])
        if isinstance(first, int) and isinstance(second, int) and isinstance(end, int):
            return max(math.ceil((end - first) / (second - first)), 0) if second > first else None
        return None

    def invariants(self, loop: Instruction, start: Value) -> Value:
        """The elements of the tuple `start` that the loop leaves as they are."""
        after = self._after_one_trip(loop, start)
        return lambda i: _element(start, i) if _element(start, i) == _element(after, i) else None

    def evaluate(self, computation: Computation, name: str, parameters: list[Value]) -> Value:
        """The value of an instruction, if it follows from constants by moves and additions."""
        instruction = computation.instructions[name]

        @functools.cache
        def operand(index: int) -> Value:
            return self.evaluate(computation, instruction.operands[index], parameters)

        match instruction.opcode:
            case "constant" if re.fullmatch(r"-?\d+", instruction.arguments):
                return int(instruction.arguments)
            case "parameter" if int(instruction.arguments) < len(parameters):
                return parameters[int(instruction.arguments)]
            case "tuple":
                return operand
            case "get-tuple-element":
                return _element(operand(0), int(instruction.attribute("index")))
            case "copy" | "bitcast" | "convert" | "opt-barrier":
                return operand(0)
            case "while":
                return self.invariants(instruction, operand(0))
            case "fusion" if re.match(r"[su]\d+\[\]", instruction.shape):
                fused = self.called(instruction, "calls")
                given = list(map(operand, range(len(instruction.operands))))
                return self.evaluate(fused, fused.root, given)
            case "add":
                left, right = operand(0), operand(1)
                return left + right if isinstance(left, int) and isinstance(right, int) else None
            case _:
                return None

    def _counter_and_limit(self, condition: Computation, parameters: list[Value]) -> list[Value]:
        """The two sides of a condition of the form `counter < limit`."""
        test = condition.instructions[condition.root]
        operands = [self.evaluate(condition, name, parameters) for name in test.operands]
        if test.opcode == "fusion":
            return self._counter_and_limit(self.called(test, "calls"), operands)
        return operands if test.attribute("direction") == "LT" else [None, None]

    def _after_one_trip(self, loop: Instruction, start: Value) -> Value:
        body = self.called(loop, "body")
        return self.evaluate(body, body.root, [start])


def _element(value: Value, index: int) -> Value:
    return value(index) if callable(value) else None
