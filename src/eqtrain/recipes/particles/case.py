"""From positions to what a model sees, and from what it predicts to the next positions."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

import eqtrain as et
from eqtrain.recipes.particles.config import Config, FeatureConfig, Vector
from eqtrain.recipes.particles.neighbours import Sizes, find_edges
from eqtrain.recipes.particles.space import Box

Frames: TypeAlias = Float[Array, "frames particles dim"]
Vectors: TypeAlias = Float[Array, "particles dim"]
Types: TypeAlias = Int[Array, " particles"]
Kind: TypeAlias = Literal["acceleration", "velocity"]

PADDING, WALL, MOVING_WALL, NUM_TYPES = -1, 1, 2, 9


def is_kinematic(types: Int[Any, "*shape"]) -> Bool[Any, "*shape"]:
    """Whether a particle's path is given, rather than predicted."""
    return (types == WALL) | (types == MOVING_WALL) | (types == PADDING)


def length(vectors: Float[Array, "*places dim"]) -> Float[Array, "*places"]:
    """With a gradient of 0, not NaN, at 0."""
    squares = (vectors**2).sum(-1)
    return jnp.where(squares == 0, 0, jnp.sqrt(jnp.where(squares == 0, 1, squares)))


def direction(vectors: Float[Array, "*places dim"]) -> Float[Array, "*places dim"]:
    """Unit vectors, or 0 for 0."""
    lengths = length(vectors)[..., None]
    return vectors / jnp.where(lengths == 0, 1, lengths)


@dataclasses.dataclass(frozen=True)
class Scale:
    mean: Vector
    std: Vector

    @staticmethod
    def of(mean: Any, std: Any, config: FeatureConfig) -> "Scale":
        """The data's statistics, widened by the noise."""
        mean, variance = np.array(mean, float), np.square(std)
        if config.isotropic:
            mean, variance = (np.full(len(x), x.mean()) for x in (mean, variance))
        return Scale(tuple(mean.tolist()), tuple(np.sqrt(variance + config.noise**2).tolist()))

    def normalize(self, x: Float[Array, "*places dim"]) -> Float[Array, "*places dim"]:
        return (x - np.array(self.mean, x.dtype)) / np.array(self.std, x.dtype)

    def restore(self, x: Float[Array, "*places dim"]) -> Float[Array, "*places dim"]:
        return x * np.array(self.std, x.dtype) + np.array(self.mean, x.dtype)


class Graph(eqx.Module):
    """A model's input. An unused edge has the number of particles as its receiver and sender."""

    velocities: Float[Array, "particles steps dim"]
    """Normalised, the oldest first."""
    speeds: Float[Array, "particles steps"] | None
    walls: Float[Array, "particles 2 dim"] | None
    """The distances to an open box's low and high sides, in radii, clipped to ±1."""
    force: Vectors | None
    types: Types
    receivers: Int[Array, " edges"]
    senders: Int[Array, " edges"]
    offsets: Float[Array, "edges dim"]
    """From the sender to the receiver, in radii."""

    @property
    def distances(self) -> Float[Array, "edges 1"]:
        return length(self.offsets)[:, None]

    @property
    def node_features(self) -> Float[Array, "particles features"]:
        parts = self.velocities, self.speeds, self.walls, self.force
        return jnp.hstack([x.reshape(len(x), -1) for x in parts if x is not None])

    @property
    def edge_features(self) -> Float[Array, "edges dim+1"]:
        return jnp.hstack([self.offsets, self.distances])

    @property
    def directions(self) -> Float[Array, "edges dim"]:
        return direction(self.offsets)

    @property
    def node_vectors(self) -> Float[Array, "particles dim vectors"]:
        """The features that turn with the scene."""
        parts = self.velocities, self.walls, None if self.force is None else self.force[:, None]
        return jnp.concatenate([x for x in parts if x is not None], axis=1).mT

    def node_scalars(self, *, speeds: bool) -> Float[Array, "particles scalars"]:
        """The features that do not: the type, one-hot, after the speeds if those are wanted."""
        types = jax.nn.one_hot(self.types, NUM_TYPES, dtype=self.velocities.dtype)
        return jnp.hstack([length(self.velocities), types]) if speeds else types

    def at_senders(self, x: Float[Array, "particles *rest"]) -> Float[Array, "edges *rest"]:
        return x.take(self.senders, 0, mode="clip")

    def at_receivers(self, x: Float[Array, "particles *rest"]) -> Float[Array, "edges *rest"]:
        return x.take(self.receivers, 0, mode="clip", indices_are_sorted=True)

    def received(self, x: Float[Array, "edges *rest"]) -> Float[Array, "particles *rest"]:
        """The sum over each particle's incoming edges."""
        return jax.ops.segment_sum(x, self.receivers, len(self.types), indices_are_sorted=True)

    def astype(self, dtype: Any) -> "Graph":
        return jax.tree.map(lambda x: x.astype(dtype) if eqx.is_inexact_array(x) else x, self)


class Motion(NamedTuple):
    """One frame's change, in each of its forms. The first two are normalised."""

    acceleration: Vectors
    velocity: Vectors
    position: Vectors


@dataclasses.dataclass(frozen=True)
class Case:
    """A physical setting, and how it is shown to a model."""

    box: Box
    radius: float
    velocity: Scale
    acceleration: Scale
    features: FeatureConfig
    force: Callable[[Array], Array] | None = None
    dtype: Any = np.float32
    spacing: float = 1.0
    frame_time: float = 1.0

    @staticmethod
    def of(config: Config, force: Callable[[Array], Array] | None = None) -> "Case":
        """From a settled configuration, and the function of its `force.py` if it uses one."""
        scene: Any = config.scene
        return Case(
            Box(scene.low, scene.high, scene.periodic),
            scene.radius,
            Scale.of(scene.velocity_mean, scene.velocity_std, config.features),
            Scale.of(scene.acceleration_mean, scene.acceleration_std, config.features),
            config.features,
            force if scene.force is None else lambda position: jnp.array(scene.force),
            np.float64 if config.float64 else np.float32,
            scene.spacing or 1.0,
            scene.frame_time or 1.0,
        )

    @property
    def dim(self) -> int:
        return len(self.box.low)

    def outline(self) -> Graph:
        """A graph of one particle, from which a model reads the sizes of its features."""
        history = jax.ShapeDtypeStruct((self.features.history, 1, self.dim), self.dtype)
        shapes = jax.eval_shape(lambda x: self.graph(x, jnp.zeros(1, int), Sizes(1, 1)), history)
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes[0])

    @et.typechecked
    def graph(self, history: Frames, types: Types, capacity: Sizes) -> tuple[Graph, Sizes]:
        """The graph at the newest frame, and the capacity that it needed."""
        box, x = self.box, history[-1]
        velocities = self.velocity.normalize(box.displacement(history[1:], history[:-1]))
        velocities = velocities.swapaxes(0, 1)
        low, high = np.array([box.low, box.high], x.dtype)
        walls = (jnp.stack([x - low, high - x], axis=1) / self.radius).clip(-1, 1)
        receivers, senders, needed = find_edges(x, types != PADDING, box, self.radius, capacity)
        ends = (x.take(indices, 0, mode="clip") for indices in (receivers, senders))
        graph = Graph(
            velocities=velocities,
            speeds=length(velocities) if self.features.magnitudes else None,
            walls=None if box.periodic else walls,
            force=None if self.force is None else jax.vmap(self.force)(x).astype(x.dtype),
            types=types,
            receivers=receivers,
            senders=senders,
            offsets=box.displacement(*ends) / self.radius,
        )
        return graph, needed

    @et.typechecked
    def add_noise(
        self, window: Frames, types: Types, draws: Float[Array, "steps particles dim"]
    ) -> Frames:
        """Adds a random walk to the history's velocities. Later frames keep its last offset."""
        walk = (draws * (self.features.noise / math.sqrt(len(draws)))).cumsum(0).cumsum(0)
        walk = jnp.pad(walk, [(1, 0), (0, 0), (0, 0)])
        offsets = walk[np.arange(len(window)).clip(max=len(draws))]
        return jnp.where(is_kinematic(types)[:, None], window, self.box.shift(window, offsets))

    def observed(self, frames: Float[Array, "3 particles dim"]) -> Motion:
        """The motion into the last of three frames."""
        before, velocity = self.box.displacement(frames[1:], frames[:-1])
        acceleration = self.acceleration.normalize(velocity - before)
        return Motion(acceleration, self.velocity.normalize(velocity), frames[2])

    def integrate(self, history: Frames, kind: Kind, output: Vectors) -> Motion:
        """The motion that a model's `output`, an acceleration or a velocity, stands for."""
        before, output = (
            self.box.displacement(history[-1], history[-2]),
            output.astype(history.dtype),
        )
        if kind == "acceleration":
            velocity = before + self.acceleration.restore(output)
            forms = output, self.velocity.normalize(velocity)
        else:
            velocity = self.velocity.restore(output)
            forms = self.acceleration.normalize(velocity - before), output
        return Motion(*forms, self.box.shift(history[-1], velocity))

    def predict(
        self, model: Any, history: Frames, types: Types, capacity: Sizes
    ) -> tuple[Motion, Sizes]:
        graph, needed = self.graph(history, types, capacity)
        return self.integrate(history, model.predicts, model(graph)), needed

    def advance(
        self, model: Any, history: Frames, types: Types, given: Vectors, capacity: Sizes
    ) -> tuple[Frames, Sizes]:
        """`history`, moved on by one frame in which kinematic particles are where `given` says."""
        motion, needed = self.predict(model, history, types, capacity)
        newest = jnp.where(is_kinematic(types)[:, None], given, motion.position)
        return jnp.concatenate([history[1:], newest[None]]), needed
