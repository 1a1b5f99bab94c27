"""A description of the usual optimisers and schedules."""

import dataclasses
from collections.abc import Collection
from typing import TYPE_CHECKING, Annotated, Literal

from tyro.conf import arg

from eqtrain._base.errors import InputError, require_at_least, warn
from eqtrain.config.flags import as_flag
from eqtrain.config.values import check_fields, in_steps

if TYPE_CHECKING:
    import optax

_USED_ONLY_BY = {
    "nesterov": ("name", ["sgd"]),
    "beta2": ("name", ["adamw", "muon"]),
    "epsilon": ("name", ["adamw", "muon"]),
    "horizon": ("schedule", ["cosine", "exponential", "wsd"]),
    "final_rate": ("schedule", ["cosine", "exponential", "plateau", "wsd"]),
    "decay_share": ("schedule", ["wsd"]),
    "decay_factor": ("schedule", ["exponential", "plateau"]),
    "plateau_patience": ("schedule", ["plateau"]),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class OptimizerConfig:
    """The optimiser and its learning rate.

    It describes the usual optimisers in plain values, which can be flags and can be stored with a
    run. `build` makes the Optax optimiser. `make_step` takes any other Optax optimiser too.

    >>> optimizer = et.OptimizerConfig(name="sgd", learning_rate=0.5, momentum=0.0).build()
    >>> weights, gradients = jnp.zeros(3), jnp.ones(3)
    >>> updates, _ = optimizer.update(gradients, optimizer.init(weights), weights)
    >>> updates.tolist()
    [-0.5, -0.5, -0.5]

    See also: `et.TrainConfig`, `et.ReduceOnPlateau`.
    """

    name: Literal["adamw", "muon", "sgd"] = "adamw"
    """AdamW, SGD with momentum, or Muon for the hidden matrices and AdamW for the rest."""
    learning_rate: float = 1e-3
    """The peak learning rate, reached at the end of the warm-up."""
    reference_batch_size: int | None = None
    """The batch size that the learning rate is meant for. For others it is scaled in proportion."""
    schedule: Literal["constant", "cosine", "exponential", "plateau", "wsd"] = "constant"
    """How the rate falls after the warm-up. With plateau, it falls whenever validation stalls. With
    wsd, it stays, and then falls in a line."""
    warmup: Annotated[int | str, arg(metavar="DURATION")] = 0
    """How long the rate rises from 0: in steps (100), or in epochs (5ep)."""
    horizon: Annotated[int | str | None, arg(metavar="DURATION")] = None
    """When the schedule ends, in steps or epochs. By default the steps that the run began with."""
    final_rate: float = 0.0
    """The rate at which cosine and wsd end, and below which the others do not fall."""
    decay_share: float = 0.2
    """The share of the steps after the warm-up in which wsd falls. With 1 it is a triangle."""
    decay_factor: float = 0.1
    """The factor by which an exponential schedule has fallen at the horizon, or the rate falls
    at each plateau."""
    plateau_patience: int = 10
    """A plateau is this many validations in a row without a better score."""
    weight_decay: float = 0.0
    """AdamW's decoupled weight decay, or the factor of SGD's L2 penalty, half the squares' sum."""
    no_decay: tuple[Literal["norms", "biases"], ...] = ()
    """The parameters that get no weight decay."""
    layer_decay: float = 1.0
    """For fine-tuning: each block learns at this share of the next one's rate, such as 0.75."""
    backbone_share: float | None = 1.0
    """For fine-tuning: the model's `backbone` learns at this share of the rate. With None, classify
    and regress choose one for the kind of backbone."""
    clip_norm: float | None = None
    """Scale the gradient down to at most this global norm."""
    momentum: float = 0.9
    """The momentum of SGD and Muon, or AdamW's beta1: the decay of its average of the gradients."""
    nesterov: bool = True
    """Whether SGD's momentum is Nesterov's or plain. AdamW's is always plain."""
    beta2: float = 0.999
    """The decay of AdamW's average of the squared gradients."""
    epsilon: float = 1e-8
    """The term that keeps AdamW's denominator from 0."""

    def __post_init__(self) -> None:
        check_fields(self)
        names = "learning_rate", "final_rate", "decay_factor", "weight_decay", "epsilon"
        require_at_least(0, **{name: getattr(self, name) for name in names})
        for name in ("momentum", "beta2"):
            if not 0 <= getattr(self, name) < 1:
                raise InputError(f"{name} must lie in [0, 1), but is {getattr(self, name)}.")
        if not self.nesterov and self.name != "sgd":
            raise InputError(
                "nesterov=False (--optimizer.no-nesterov) is for SGD, but the optimiser is "
                f"{self.name}. Leave it out, or set name to sgd (--optimizer.name sgd)."
            )
        if self.clip_norm is not None and not self.clip_norm > 0:
            raise InputError(f"clip_norm must be positive or None, but is {self.clip_norm}.")
        for name in ("layer_decay", "decay_share"):
            if not 0 < getattr(self, name) <= 1:
                raise InputError(f"{name} must lie in (0, 1], but is {getattr(self, name)}.")
        require_at_least(0, backbone_share=self.backbone_share)
        require_at_least(1, reference_batch_size=self.reference_batch_size)
        require_at_least(1, plateau_patience=self.plateau_patience)
        if self.schedule == "plateau" and not 0 < self.decay_factor < 1:
            raise InputError(
                f"At a plateau, decay_factor must lie between 0 and 1, but is {self.decay_factor}."
            )
        if self.schedule == "plateau" and self.horizon is not None:
            raise InputError(
                "A plateau schedule has no horizon. Set that to None (--optimizer.horizon None)."
            )
        # Refuses a malformed duration now, before the length of an epoch is known.
        in_steps("warmup", self.warmup, 1)
        in_steps("horizon", self.horizon, 1)

    def build(
        self,
        steps: int | None = None,
        *,
        steps_per_epoch: int | None = None,
        batch_size: int | None = None,
    ) -> "optax.GradientTransformationExtraArgs":
        """Makes the optimiser for a run of `steps`. The step reports its learning rate.

        Without a `horizon`, the schedule ends at `steps`, and that number is kept in the
        optimiser's state. So a run that is resumed with more steps follows the schedule that it
        began with. With neither `horizon` nor `steps`, the rate does not decay.

        >>> config = et.OptimizerConfig(schedule="cosine", warmup="0.5ep", weight_decay=0.01)
        >>> optimizer = config.build(10_000, steps_per_epoch=400)
        """
        from eqtrain.optim.optimizer import build_optimizer
        from eqtrain.optim.schedule import PlateauSchedule, RateSchedule

        peak = self.learning_rate
        if self.reference_batch_size is not None:
            if batch_size is None:
                raise InputError("reference_batch_size is set, so `build` needs batch_size.")
            peak = peak * batch_size / self.reference_batch_size
        levels = peak, self.final_rate, self.decay_factor
        warmup = in_steps("warmup", self.warmup, steps_per_epoch) or 0
        if steps and steps <= warmup:
            warn(
                f"The run ends within its warm-up: it has {steps:,} steps, and the learning rate "
                f"rises for {warmup:,}. Shorten the optimiser's warmup "
                f"(--optimizer.warmup {steps // 10}), or raise steps (--steps)."
            )
        if self.schedule == "plateau":
            schedule = PlateauSchedule(*levels, self.plateau_patience, warmup)
        else:
            horizon = in_steps("horizon", self.horizon, steps_per_epoch)
            schedule = RateSchedule(
                self.schedule, *levels, warmup, horizon, steps, self.decay_share
            )
        return build_optimizer(
            self.name,
            schedule,
            momentum=self.momentum,
            nesterov=self.nesterov,
            beta2=self.beta2,
            epsilon=self.epsilon,
            weight_decay=self.weight_decay,
            no_decay=self.no_decay,
            clip_norm=self.clip_norm,
            layer_decay=self.layer_decay,
            backbone_share=1.0 if self.backbone_share is None else self.backbone_share,
        )


def warn_of_idle_flags(config: object, flags: Collection[str]) -> None:
    """Only flags count, since the other values may be a recipe's defaults for another optimiser."""
    if not isinstance(config, OptimizerConfig):  # A program may have a group of its own.
        return
    for name, (choice, users) in _USED_ONLY_BY.items():
        if f"optimizer.{name}" in flags and (chosen := getattr(config, choice)) not in users:
            flag = as_flag(f"optimizer.{name}")
            warn(f"{flag} has no effect with --optimizer.{choice} {chosen}.")
