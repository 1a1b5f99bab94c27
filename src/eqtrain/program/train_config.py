"""The options that every training program shares."""

import contextlib
import dataclasses
import functools
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self, TypeVar, cast

from tyro.conf import arg

from eqtrain._base.errors import EqtrainError, InputError, require_at_least, warn
from eqtrain._base.files import is_run
from eqtrain.config.values import recipe_of
from eqtrain.program import inheritance, own_model
from eqtrain.program.groups import DistributedConfig, LossScaleConfig, WandbConfig, make_loss_scale
from eqtrain.program.optimizer import OptimizerConfig, warn_of_idle_flags
from eqtrain.run.config import FitConfig, Timetable, flags_of, with_provenance
from eqtrain.run.logs.messages import WARNING_PREFIX, recording_warnings
from eqtrain.sharding.hardware import named
from eqtrain.store.folder import RunFolder

if TYPE_CHECKING:
    from eqtrain.data.loader import Loader
    from eqtrain.run.events import Callback
    from eqtrain.run.logs.protocol import Logger
    from eqtrain.run.phases import Stage
    from eqtrain.run.result import Result
    from eqtrain.sharding.layout import Layout
    from eqtrain.step.state import TrainState
    from eqtrain.step.step import Step

T = TypeVar("T")
Method = TypeVar("Method", bound=Callable[..., Any])


def noting_warnings(method: Method) -> Method:
    """Marks a method that prepares a run. Its warnings join the notes that begin the run's log."""

    @functools.wraps(method)
    def noting(self: FitConfig, *args: Any, **options: Any) -> Any:
        with recording_warnings(self.provenance.notes.append):
            return method(self, *args, **options)

    return cast(Method, noting)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainConfig(FitConfig):
    """The options of `Loader`, `make_step` and `fit`, in one dataclass.

    Extend it with your model's options, and `parse_config` makes flags of them all. Its methods
    then make the loader and the step, and start the run.

    >>> def loss_fn(model, x, key):  # The model is to learn y = 3x.
    ...     return ((jax.vmap(model)(x) - 3 * x) ** 2).mean()
    >>> sgd = et.OptimizerConfig(name="sgd", learning_rate=0.5, momentum=0.0)
    >>> config = et.TrainConfig(50, batch_size=8, optimizer=sgd, quiet=True)
    >>> loader = config.make_loader(np.linspace(-1, 1, 32))
    >>> key, step = jax.random.key(config.seed), config.make_step(loss_fn, loader)
    >>> state = step.init(eqx.nn.Linear("scalar", "scalar", key=key), key=key)
    >>> round(config.fit(step, state, loader).state.model.weight.item(), 2)
    3.0

    See also: `et.parse_config`, `et.FitConfig`, `et.OptimizerConfig`.
    """

    batch_size: int = 128
    """The examples in each step, over all devices together."""
    seed: int = 0
    """Determines the initial weights, the order of the data and every random draw."""
    workers: int | None = None
    """Threads that read batches. By default one per core, up to 8."""
    optimizer: OptimizerConfig = OptimizerConfig()
    accumulate: int = 1
    """Split each batch into this many parts and add up their gradients, to save memory."""
    exact: bool = True
    """Refuse a model or a loss whose result --accumulate would change, as BatchNorm's. With
    --no-exact, each part is a batch of its own."""
    precision: str = "f32"
    """The type to compute in: f32, bf16 or f16. A policy such as p=f32,c=f16,o=f32 sets those of
    the parameters, the computation and the output."""
    precision_overrides: Annotated[dict[str, str], arg(metavar="PATTERN TYPE ...")] = (
        dataclasses.field(default_factory=dict)
    )
    """Give the submodules whose paths match a pattern their own precision, as in head f32."""
    loss_scale: LossScaleConfig = LossScaleConfig()
    ema: float | None = None
    """Keep a moving average of the weights (an EMA) with this decay, such as 0.999."""
    skip_nonfinite: bool = True
    """Skip a step whose loss or gradient is NaN or infinite, so that it changes nothing."""
    freeze: Annotated[tuple[str, ...], arg(metavar="PATTERN ...")] = ()
    """Do not train the parameters whose paths match these patterns, such as encoder."""
    per_layer_norms: bool = False
    """Log the norms of each layer's gradients and weights."""
    devices: int | None = None
    """How many devices to use. By default all."""
    layout: Literal["data_parallel", "fsdp"] = "data_parallel"
    """Whether each device holds the whole model and optimiser, or with fsdp a part of them."""
    fsdp_within: int | Literal["node"] | None = None
    """With fsdp, split the state only within each node, or within groups of this many devices."""
    model_axis_size: int = 1
    """For tensor parallelism: the number of devices over which --sharding-rules split weights."""
    sharding_rules: Annotated[dict[str, str], arg(metavar="PATTERN AXES ...")] = dataclasses.field(
        default_factory=dict
    )
    """Split the parameters whose paths match a pattern. For example, up.weight model,None splits
    the first of that matrix's two axes over the mesh axis `model`."""
    distributed: DistributedConfig = DistributedConfig()
    wandb: WandbConfig = WandbConfig()
    plan: str | None = None
    """Instead of training, say what a step needs on this hardware, such as h100x8 or tpu-v5ex16."""
    find_rate: bool = False
    """Instead of training, draw the loss while the learning rate rises, and suggest a rate."""

    free_on_resume: ClassVar[frozenset[str]] = FitConfig.free_on_resume.union(
        ("workers", "accumulate", "exact", "per_layer_norms", "wandb"),
        ("devices", "layout", "model_axis_size", "sharding_rules", "distributed"),
        ("fsdp_within", "plan", "find_rate"),
    )

    launch_only: ClassVar[frozenset[str]] = FitConfig.launch_only.union(
        ("distributed", "plan", "find_rate")
    )

    _earlier_defaults: ClassVar[Mapping[str, Any]] = {}
    """Those of an earlier release, by dotted name. A run that was begun with them keeps them."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.seed >= 2**32:
            raise InputError(f"seed must be less than 2**32, but is {self.seed}.")
        require_at_least(0, seed=self.seed, workers=self.workers)
        require_at_least(1, batch_size=self.batch_size, accumulate=self.accumulate)
        require_at_least(1, devices=self.devices, model_axis_size=self.model_axis_size)
        if self.fsdp_within is not None and self.layout != "fsdp":
            raise InputError(
                'fsdp_within needs --layout fsdp (layout="fsdp"). Add that, or set it to None.'
            )
        if self.plan is not None:
            _hardware(self.plan)

    @classmethod
    def translate(cls, values: Mapping[str, Any], path: Path) -> Mapping[str, Any] | None:
        """Override this to let `--config` read the YAML files of another program.

        `values` are those of the file at `path`. Return them as options of this class, with nested
        mappings or dotted names for groups. Return `None` if they are not that program's, as those
        of a run are not.
        """
        return None

    @property
    def given(self) -> Self:
        """These options as the user gave them, before any `settle`."""
        return self.provenance.given or self

    def settle(self, **found: Any) -> Self:
        """A copy with values that follow from the data, such as its size or its statistics.

        A run stores its options both as they were given and as they were completed here. Commands
        that use the trained model read the completed ones. `--config RUN` reads the given ones,
        so that these values are found again for other data.
        """
        # The copy shares the list of notes, since both prepare the same run.
        provenance = dataclasses.replace(self.provenance, given=self.given)
        return with_provenance(dataclasses.replace(self, **found), provenance)

    @property
    def init_config(self) -> Self | None:
        """The options of the run that `init_weights` belongs to, if that is of the same recipe.

        Once this run has a checkpoint, its own stored options are returned instead. So it can
        resume even if the other run has been deleted.
        """
        path = self.init_weights
        if path is None:
            return None
        return self._begun() or self._of_same_recipe(path.parent if path.is_file() else path)

    def inherit(self, *names: str, but: tuple[str, ...] = ()) -> Self:
        """A copy that takes these options from the run of `init_weights`, and says so.

        Name the options that the weights depend on, such as `"size"` or `"model.mean"`, or whole
        groups, such as `"model"`. The options in `but` are left out. An option is taken if it is
        None or was left at its default. Nothing changes unless `init_weights` belongs to a run of
        the same recipe.
        """
        if (resumed := self._with_earlier_defaults()) is not self:
            return resumed.inherit(*names, but=but)
        source = self.init_config
        if source is None:
            return self
        is_new = self._begun() is None
        wanted = [name for name in inheritance.expand(self, names) if name not in but]
        found = inheritance.differing(self, source, wanted if is_new else [*wanted, "init_only"])
        taken = {name: value for name, value in found.items() if inheritance.is_open(self, name)}
        if is_new and taken:
            self._say(f"Taken from {self.init_weights}: {inheritance.as_flags(taken)}.")
        if is_new and (overruled := {k: v for k, v in found.items() if k not in taken and v != ()}):
            flags = inheritance.as_flags(overruled)
            self._say(f"Given otherwise, so not taken from {self.init_weights}: {flags}.")
        return self._with(taken)

    def with_model(self, build: Callable[..., Any] | None) -> Self:
        """A copy whose `model`, a `kit.ModelOptions`, has the user's function `build` at hand.

        Without one, the function is that of the flag `--model.builder`, which this imports. A name
        from a file or a run is never imported.
        """
        group: Any = getattr(self, "model")  # noqa: B009
        if build is not None:
            builder = own_model.Builder.of(build)
        elif type(group.builder) is str and "model.builder" in flags_of(self):
            builder = own_model.Builder.imported(group.builder)
        else:  # The name from a run that has begun makes `build_own` ask for the function.
            begun = getattr(self._begun(), "model", group)
            builder = group.builder or begun.builder
        return self._with({} if builder is group.builder else {"model.builder": builder})

    def own_validation(self, train: Any, valid: T | None) -> T:
        """Returns `valid`, after checking that `train` is the data that this run was trained on.

        Use it where a command opens a run's data again, to get the same validation split.
        An imported run has no record of its data, so any passes.
        """
        stored = None if self.run_dir is None else RunFolder(self.run_dir).data_fingerprint()
        is_imported = self.steps == 0 and stored is None
        if self.run_dir is None or not (is_imported or train.fingerprint == stored):
            raise InputError(
                f"The data that {self.run_dir} was trained on has changed since, or was given in "
                "Python. Name the data to use."
            )
        if valid is None:
            raise InputError(
                f"{self.run_dir} held no data out for validation. Name the data to use."
            )
        return valid

    def announce(self, next_step: str) -> None:
        """Says where the results are and what to do next, from the first process alone."""
        import jax

        if self.run_dir is not None and not self.quiet and jax.process_index() == 0:
            samples = self.run_dir / RunFolder(self.run_dir).samples.name
            print(f"The weights and logs are in {self.run_dir}, and the pictures in {samples}.")
            print(next_step)

    def warn_of_result(self, message: str) -> None:
        """Warns after `fit` has ended, from the first process, and adds that to the run's log."""
        import jax

        if jax.process_index() != 0:
            return
        if self.run_dir is not None:
            folder, line = RunFolder(self.run_dir), f"{WARNING_PREFIX}{message}\n"
            # Another launch may have claimed the folder by now, and the log is then its own.
            with contextlib.suppress(EqtrainError), folder.claim():
                folder.append(folder.log_file, line.encode(errors="backslashreplace"))
        warn(message)

    def make_loader(self, source: Any, **options: Any) -> "Loader":
        """A `Loader` with this batch size, seed and number of workers."""
        from eqtrain.data.loader import Loader

        return Loader(source, self.batch_size, seed=self.seed, workers=self.workers, **options)

    def make_layout(self, *, explicit: bool = False) -> "Layout":
        """The layout, after joining other processes if asked. Call it before using a device.

        With `plan`, its devices are virtual, and no process is joined. `explicit` is that of
        `Layout`.
        """
        from jax.sharding import PartitionSpec

        from eqtrain.sharding.layout import FSDP_MIN_SIZE, layout_of
        from eqtrain.sharding.mesh import make_mesh

        axes = {name for text in self.sharding_rules.values() for name in _axis_names(text)}
        if self.model_axis_size > 1 and "model" not in axes:
            warn(
                f"model_axis_size (--model-axis-size) is {self.model_axis_size}, but no rule names "
                "the axis `model`, so the devices along it repeat each other's work. Add "
                "sharding_rules (--sharding-rules PATTERN None,model), or set the size to 1."
            )
        has_model_axis = self.model_axis_size > 1 or self.sharding_rules
        model = self.model_axis_size if has_model_axis else None
        mesh = make_mesh(self._take_devices(), within=self.fsdp_within, model=model)
        rules = {
            pattern: PartitionSpec(*_axis_names(axes))
            for pattern, axes in self.sharding_rules.items()
        }
        min_size = FSDP_MIN_SIZE if self.layout == "fsdp" else None
        return layout_of(mesh, rules, fsdp_min_size=min_size, explicit=explicit)

    @noting_warnings
    def make_step(self, loss_fn: Callable[..., Any], loader: "Loader", **options: Any) -> "Step":
        """The step with these options and `donate=True`. Call it before building the model.

        The loader turns epochs into steps. `options`, such as `optimizer` or `trainable`, go to
        `eqtrain.make_step`, in the place of those that the configuration gives.

        With `plan`, the states that the step makes have only shapes, and `fit` prints the plan.
        """
        from eqtrain.data.loader import Loader
        from eqtrain.step.precision.policy import Precision
        from eqtrain.step.step import make_step

        if not isinstance(loader, Loader):
            raise InputError(
                f"A configuration's make_step takes a Loader, not a {type(loader).__name__}. "
                "To use an optimiser of your own, add it as `optimizer=`."
            )
        layout = options.get("layout") or self.make_layout()
        precision = Precision.parse(self.precision)
        precision = dataclasses.replace(precision, overrides=self.precision_overrides)
        loss_scale = make_loss_scale(self.loss_scale, precision, flags_of(self))
        if "optimizer" not in options:
            optimizer = self.optimizer
            warn_of_idle_flags(optimizer, flags_of(self))
            if self.find_rate:
                from eqtrain.program.range_test import rising

                optimizer = rising(optimizer)
            options["optimizer"] = optimizer.build(
                Timetable.of(self, loader.steps_per_epoch).steps,
                steps_per_epoch=loader.steps_per_epoch,
                batch_size=loader.batch_size,
            )
        configured: dict[str, Any] = {
            "freeze": self.freeze,
            "layout": layout,
            "accumulate": self.accumulate,
            "exact": self.exact,
            "precision": precision,
            "loss_scale": loss_scale or "none",
            "ema": self.ema,
            "skip_nonfinite": self.skip_nonfinite,
            "per_layer_norms": self.per_layer_norms,
            "donate": True,
        }
        step = make_step(loss_fn, **configured | options)
        if loader.collate is None:
            step.definition.require_batch_size(loader.batch_size, option=" (--batch-size)")
        return step

    def fit(
        self,
        step: "Step",
        state: "TrainState",
        loader: Any,
        *,
        pictures: "Callback | None" = None,
        callbacks: "Iterable[Callback]" = (),
        loggers: Iterable[Any] = (),
        **options: Any,
    ) -> "Result":
        """Calls `fit` with this configuration, and with the W&B logger that it asks for.

        The callback `pictures` runs at each validation, if there is a run folder or a W&B project
        to keep its pictures. With `plan` or `find_rate`, this prints that, and exits with the
        status 0.
        """
        from eqtrain.run.events import every
        from eqtrain.run.fit import fit

        config = self._without_validation_defaults() if options.get("valid") is None else self
        if pictures and (self.run_dir or self.wandb.project):
            callbacks = [*callbacks, every("validation", pictures)]
        options |= {"callbacks": callbacks, "loggers": [*loggers, *self._wandb_loggers()]}
        config._warn_of_overruled_flags()
        return fit(step, state, loader, config, **options)

    def _before_run(self, stages: "Sequence[Stage]", state: "TrainState") -> None:
        if self.plan is not None:
            from eqtrain.plans.plan import print_plans

            print_plans(stages, state, self)
            raise SystemExit(0)
        if self.find_rate:
            from eqtrain.program.range_test import print_rate

            reference = self.optimizer.reference_batch_size or self.batch_size
            print_rate(stages[0], state, self, scale=reference / self.batch_size)
            raise SystemExit(0)

    @noting_warnings
    def _warn_of_overruled_flags(self) -> None:
        """A program replaces a default that does not suit its data, even if a flag repeated it."""
        names = [x for x in ("best_metric", "patience") if x in flags_of(self)]
        for name, asked in inheritance.differing(self, self.given, names).items():
            if asked is not None:
                flag, used = (inheritance.as_flags({name: x}) for x in (asked, getattr(self, name)))
                warn(f"{flag} does not suit this data, so the run has {used} in its place.")

    def _begun(self) -> Self | None:
        """The stored options of this run, if it has a checkpoint to resume from."""
        if self.run_dir is None or self.find_rate or not RunFolder(self.run_dir).checkpoint_steps():
            return None
        return self._of_same_recipe(self.run_dir)

    def _with(self, values: Mapping[str, Any]) -> Self:
        """`settle` by dotted names."""
        return self.settle(**inheritance.changes(self, values)) if values else self

    def _with_earlier_defaults(self) -> Self:
        begun = self._begun() if self._earlier_defaults else None
        if begun is None or begun.optimizer.name == type(self).optimizer.name:
            return self
        theirs = inheritance.differing(self, begun, self._earlier_defaults).items()
        kept = {k: x for k, x in theirs if x == self._earlier_defaults[k]}
        return self._with({k: x for k, x in kept.items() if inheritance.is_open(self, k)})

    def _of_same_recipe(self, folder: Path) -> Self | None:
        is_same = is_run(folder) and RunFolder(folder).recipe() == recipe_of(type(self))
        return self.of_run(folder) if is_same else None

    def _say(self, text: str) -> None:
        self.provenance.notes.append(text)
        # Asking JAX which process this is would start it before the processes have joined.
        if not self.quiet and not self.distributed.process_id:
            print(text, file=sys.stderr)

    def _take_devices(self) -> list[Any]:
        from eqtrain.sharding.layout import take_devices
        from eqtrain.sharding.virtual import virtual_devices

        if self.plan is None:
            self.distributed.start()
            return take_devices(self.devices)
        kind, count = _hardware(self.plan)
        if (self.devices or count) > count:
            raise InputError(
                f"devices is {self.devices}, but {self.plan} has only {count}. "
                "Set it to None (--devices None)."
            )
        return virtual_devices(kind, count)[: self.devices]

    def _wandb_loggers(self) -> "list[Logger]":
        from eqtrain.run.logs.wandb import WandbLogger

        wandb = self.wandb
        if wandb.project is None or self.plan is not None:
            return []
        folder = wandb.folder or self.run_dir or "."
        options = {"entity": wandb.entity, "name": wandb.name, "mode": wandb.mode}
        return [WandbLogger(wandb.project, folder=folder, **options)]

    def _without_validation_defaults(self) -> Self:
        """This configuration for a run without validation data.

        `fit` objects to the options of validation in such a run. That should only happen if the
        user set them, so the values that are merely a subclass's defaults are taken out.
        """
        names = "best_metric", "patience", "eval_at_start"
        defaults = {name: getattr(type(self), name) for name in names}
        own = [name for name, x in defaults.items() if x and getattr(self, name) == x]
        return self._with({name: getattr(FitConfig, name) for name in own})


def _hardware(plan: str) -> tuple[str, int]:
    """`("h100", 8)` for `"h100x8"`."""
    found = re.fullmatch(r"(.+)x(\d+)", plan.lower())
    if found is None:
        raise InputError(f"plan is {plan!r}, but must be a kind and a count, such as h100x8.")
    named(found[1])
    return found[1], int(found[2])


def _axis_names(text: str) -> list[str | None]:
    """`[None, "model"]` for `"None,model"`."""
    names = [name.strip() for name in text.split(",")]
    return [None if name in ("", "None") else name for name in names]
