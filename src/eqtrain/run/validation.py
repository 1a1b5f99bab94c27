"""What `fit` validates on: a loader, an iterable, a function, or several of those by name."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from eqtrain._base import trees
from eqtrain._base.errors import InputError, warn
from eqtrain.data import contents
from eqtrain.data.loader import Loader
from eqtrain.run.batches import require_batches
from eqtrain.run.config import FitConfig
from eqtrain.run.evaluate import compile_ahead, evaluate
from eqtrain.run.logs.columns import column_order
from eqtrain.run.loop import Loop
from eqtrain.run.retry import CapacityError
from eqtrain.sharding import processes
from eqtrain.step.metrics import Metric
from eqtrain.step.state import TrainState


class Validation:
    """`valid`, `valid_fn` and `test` as `fit` takes them. It is false without `valid`."""

    def __init__(
        self, valid: Any, fn: Callable[..., Any] | None, config: FitConfig, test: Any
    ) -> None:
        self._fn, self._ema, self.has_test = fn, config.use_ema, test is not None
        self._sets, self._test_sets = _by_name(valid, "valid"), _by_name(test, "test")
        if valid is None:
            _require_no_options(config)
        sources = list(self._sets.values())
        if fn is not None and all(map(callable, [*sources, *self._test_sets.values()])):
            warn("valid_fn has no effect without batches to evaluate. Give those as `valid`.")
        self.uses_the_loss = bool(sources) and fn is None and not any(map(callable, sources))

    def __bool__(self) -> bool:
        return bool(self._sets)

    @property
    def default_metric(self) -> str:
        """What picks the best checkpoint unless `best_metric` does: the first set's loss."""
        return _prefixed(next(iter(self._sets), ""), "loss")

    def facts(self) -> dict[str, Any]:
        """What is known of the data, for a resumed run to compare."""
        facts = {}
        for name, source in self._sets.items():
            path = trees.join("valid", name)
            if isinstance(own := getattr(source, "loader", None), Loader):
                source = own
            if isinstance(source, Loader):
                facts[f"{path}.examples"] = source.num_examples
                facts[f"{path}.fingerprint"] = source.source.fingerprint
                facts[f"{path}.contents"] = source.source.contents
            elif isinstance(source, list | tuple):
                facts[f"{path}.contents"] = contents.of_items(source)
            elif hasattr(source, "fingerprint"):
                facts[f"{path}.fingerprint"] = source.fingerprint
                facts[f"{path}.contents"] = getattr(source, "contents_digest", None)
        return facts

    def compile_ahead(self, loop: Loop) -> None:
        state = loop.state(keep=False)
        for source in self._sets.values():
            compile_ahead("measure", self._fn, loop.step, state, source, ema=self._ema)

    def measure(self, loop: Loop) -> dict[str, Any]:
        """The metrics of the loop's current state."""
        return self._measure(loop, self._sets, None)

    def test(self, loop: Loop, best: TrainState | None) -> dict[str, Any]:
        """The test scores of the `best` state, or else of the loop's."""
        return self._measure(loop, self._test_sets, best)

    def _measure(
        self, loop: Loop, sets: Mapping[str, Any], state: TrainState | None
    ) -> dict[str, Any]:
        loop.wait()
        with loop.clock.timing("validating"):
            return {
                _prefixed(name, metric): value
                for name, source in sets.items()
                for metric, value in _on_host(self._measure_one(loop, source, state)).items()
            }

    def _measure_one(self, loop: Loop, source: Any, state: TrainState | None) -> Any:
        if callable(source):
            with jax.set_mesh(loop.step.layout.mesh):
                return source(state or loop.state())
        run = functools.partial(evaluate, loader=source, fn=self._fn, ema=self._ema)
        while True:
            try:
                return run(loop.step, state or loop.state(keep=False))
            except CapacityError as overflow:
                loop.enlarge(overflow)


def _by_name(given: Any, option: str) -> dict[str, Any]:
    """The sets in `valid` or `test`. A lone one has the empty name."""
    sets = {} if given is None else {"": given}
    if isinstance(given, Mapping) and not any(map(trees.is_array, given.values())):
        if not given:
            raise InputError(f"`{option}` is an empty dict. Name a set in it, or leave it out.")
        sets = {str(name): source for name, source in given.items()}
    for source in sets.values():
        if isinstance(source, Iterator):
            raise InputError(
                f"`{option}` holds a {type(source).__name__}, which can be read only once. "
                "Give a Loader, a list of batches, or an iterable that starts anew each time."
            )
        if not (callable(source) or isinstance(source, Loader)):
            require_batches(source, f"'{option}' of fit")
    return sets


def _require_no_options(config: FitConfig) -> None:
    if config.patience is not None or config.best_metric is not None:
        raise InputError(
            "patience and best_metric judge validation metrics, so the run needs `valid` data. "
            "On the command line, hold some out or set --best-metric None --patience None."
        )
    if config.eval_at_start:
        warn("eval_at_start (--eval-at-start) has no effect without validation data. Add some.")


def _prefixed(name: str, metric: str) -> str:
    return f"{name}/{metric}" if name else metric


def _on_host(valid: Any) -> dict[str, Any]:
    """What a validation returned, as floats and NumPy arrays."""
    if not isinstance(valid, Mapping):
        raise InputError(f"`valid` must return a dict of metrics, not a {type(valid).__name__}.")

    def convert(name: str, given: Any) -> Any:
        value = np.asarray(processes.to_host(given.value if isinstance(given, Metric) else given))
        if value.dtype.kind in "OSU":
            raise InputError(f"The metric {name!r} must be a number or an array, but is {given!r}.")
        return float(value) if value.ndim == 0 else value

    named = {str(name): value for name, value in valid.items()}
    return {name: convert(name, named[name]) for name in sorted(named, key=column_order)}
