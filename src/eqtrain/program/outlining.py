"""The step of a program that was started with `--plan`."""

from collections.abc import Callable

import equinox as eqx
from jaxtyping import PRNGKeyArray, PyTree

from eqtrain.sharding.placement import outside_any_mesh
from eqtrain.step.state import TrainState
from eqtrain.step.step import Step


class OutliningStep(Step):
    """The same step, but its first state has only shapes, since virtual devices hold no arrays."""

    def __init__(self, step: Step) -> None:
        vars(self).update(vars(step))

    def init(self, model: PyTree, *, key: PRNGKeyArray, model_state: PyTree = None) -> TrainState:
        with outside_any_mesh():
            return eqx.filter_eval_shape(super().init, model, key=key, model_state=model_state)

    def init_from(self, build: Callable[..., PyTree], *, key: PRNGKeyArray) -> TrainState:
        init_from = super().init_from
        with outside_any_mesh():
            return eqx.filter_eval_shape(lambda key: init_from(build, key=key), key)
