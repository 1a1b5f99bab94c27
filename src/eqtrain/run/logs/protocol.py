"""The one interface of all loggers."""

from collections.abc import Mapping
from typing import Any, Protocol, runtime_checkable

from eqtrain.run.pictures import Pixels


@runtime_checkable
class Logger(Protocol):
    """The methods that `fit` calls, on the first process only, to record a run.

    To send metrics somewhere of your own, give `fit` any object that has these four methods.

    >>> class Printer:
    ...     def open(self, resumed_step, config): ...
    ...     def log_scalars(self, step, split, values):
    ...         if split == "train":
    ...             print(step, round(values["loss"], 4))
    ...     def log_image(self, step, name, image): ...
    ...     def close(self): ...
    >>> def loss_fn(model, x, key):  # The model is to learn y = 3x.
    ...     return ((jax.vmap(model)(x) - 3 * x) ** 2).mean()
    >>> key, step = jax.random.key(0), et.make_step(loss_fn, optax.sgd(0.5))
    >>> state = step.init(eqx.nn.Linear("scalar", "scalar", key=key), key=key)
    >>> loader = et.Loader(np.linspace(-1, 1, 32), batch_size=8)
    >>> result = et.fit(step, state, loader, et.FitConfig(200, quiet=True), loggers=[Printer()])
    100 ...
    200 0.0

    See also: `et.fit`, `et.WandbLogger`.
    """

    def open(self, resumed_step: int | None, config: Mapping[str, Any]) -> None:
        """Starts a run, or resumes one. The steps after `resumed_step` will be logged again."""
        ...

    def log_scalars(self, step: int, split: str, values: Mapping[str, float]) -> None:
        """Records a row of `"train"`, `"valid"` or `"speed"`. The first two include `epoch`."""
        ...

    def log_image(self, step: int, name: str, image: Pixels) -> None:
        """Records a uint8 picture of the shape (height, width, channels)."""
        ...

    def close(self) -> None: ...
