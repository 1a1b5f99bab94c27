"""Learns the energy of small clusters of atoms with a graph network, and so their forces.

    python examples/graph_network.py    # Prints the error of the forces on new clusters.

The atoms interact by the potential of Morse (1929). The network passes messages through filters
that depend on distance, after SchNet (Schütt et al., 2017).

Clusters differ in size, so several are joined into one graph, a pack, and padded. A device cannot
take a part of a graph, so a batch is a stack of packs, and the devices share those out.
"""

import dataclasses
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PRNGKeyArray

import eqtrain as et

Graph = dict[str, np.ndarray | Array]

# A pack has room for so many of the largest clusters, so that all batches have the same shape.
CLUSTERS, LARGEST = 4, 8
ATOMS, EDGES = CLUSTERS * LARGEST + 1, CLUSTERS * LARGEST * (LARGEST - 1)
CENTRES = np.linspace(0.5, 2.5, 16, dtype="float32")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(et.FitConfig):
    """Learns the energy and the forces of small clusters of atoms."""

    width: int = 32
    """The number of features of each atom."""
    packs: int = 8
    """Packs per batch. The number of devices must divide it, and then does not affect the run."""

    steps: int = 2000
    """The number of steps, over which the learning rate decays."""
    run_dir: Path | None = Path("runs/graph_network")
    log_every: int = 500


def draw_cluster(rng: np.random.Generator) -> Graph:
    """Atoms near some corners of a cube, with an edge from each to each other."""
    corners = rng.permutation(np.indices((2, 2, 2)).reshape(3, 8).T)[: rng.integers(2, LARGEST + 1)]
    positions = corners + rng.uniform(-0.15, 0.15, corners.shape)
    edges = np.argwhere(~np.eye(len(positions), dtype=bool))
    offsets = positions[edges[:, 0]] - positions[edges[:, 1]]
    distances = np.linalg.norm(offsets, axis=1, keepdims=True)
    decay = np.exp(2 * (1 - distances))
    pushes = 4 * decay * (decay - 1) * offsets / distances
    forces = pushes.reshape(len(positions), -1, 3).sum(1)
    energy = np.sum(decay * (decay - 2)) / 2  # Each pair has two edges.
    return {"positions": positions, "edges": edges, "energy": energy, "forces": forces}


def pack(clusters: list[Graph]) -> Graph:
    """Joins clusters into one graph. Spare edges are loops on the last atom, which is spare."""
    positions, forces = np.zeros((2, ATOMS, 3), "float32")
    edges, energy = np.full((EDGES, 2), ATOMS - 1), np.zeros(CLUSTERS, "float32")
    owner = np.full(ATOMS, CLUSTERS)  # This is out of range, so `segment_sum` drops spare atoms.
    atom = edge = 0
    for i, cluster in enumerate(clusters):
        own = slice(atom, atom + len(cluster["positions"]))
        positions[own], forces[own], owner[own] = cluster["positions"], cluster["forces"], i
        edges[edge : edge + len(cluster["edges"])] = cluster["edges"] + atom
        energy[i], atom, edge = cluster["energy"], own.stop, edge + len(cluster["edges"])
    graph = {"positions": positions, "edges": edges, "owner": owner}
    return graph | {"energy": energy, "forces": forces}


def make_loader(count: int, packs: int, seed: int) -> et.Loader:
    def collate(clusters: list[Graph]) -> Graph:
        # The last batch of a validation has fewer clusters, and some of its packs may be empty.
        return jax.tree.map(
            lambda *x: np.stack(x), *(pack(clusters[i::packs]) for i in range(packs))
        )

    rng = np.random.default_rng(seed)
    return et.Loader([draw_cluster(rng) for _ in range(count)], packs * CLUSTERS, collate=collate)


class Potential(eqx.Module):
    filters: list[eqx.nn.Linear]
    updates: list[eqx.nn.MLP]
    readout: eqx.nn.Linear

    def __init__(self, width: int, key: PRNGKeyArray) -> None:
        keys = jax.random.split(key, 5)
        self.filters = [eqx.nn.Linear(len(CENTRES), width, key=key) for key in keys[:2]]
        # The forces are a derivative, so the activation must be smooth.
        self.updates = [eqx.nn.MLP(width, width, width, 1, jax.nn.silu, key=k) for k in keys[2:4]]
        self.readout = eqx.nn.Linear(width, "scalar", key=keys[4])

    def __call__(
        self, positions: Float[Array, "atoms 3"], graph: Graph
    ) -> Float[Array, " clusters"]:
        """The energy of each cluster."""
        receivers, senders = graph["edges"].T
        # A spare edge has length 0, where the plain norm's gradient is NaN.
        distances = optax.safe_norm(positions[receivers] - positions[senders], 1e-3, axis=1)
        basis = jnp.exp(-20 * (distances[:, None] - CENTRES[None]) ** 2)
        features = jnp.ones((ATOMS, self.readout.in_features))
        for radial_filter, update in zip(self.filters, self.updates, strict=True):
            messages = features[senders] * jax.vmap(radial_filter)(basis)
            features += jax.vmap(update)(jax.ops.segment_sum(messages, receivers, ATOMS))
        return jax.ops.segment_sum(jax.vmap(self.readout)(features), graph["owner"], CLUSTERS)

    def energy_and_forces(
        self, graph: Graph
    ) -> tuple[Float[Array, " clusters"], Float[Array, "atoms 3"]]:
        # No edge joins two clusters, so one backward pass gives the forces in all of them.
        energy, pull_back = jax.vjp(lambda positions: self(positions, graph), graph["positions"])
        return energy, pull_back(-jnp.ones_like(energy))[0]


@et.per_example
def loss_fn(model: Potential, graph: Graph, key: PRNGKeyArray) -> tuple[et.Mean, dict]:
    # Padding has no energy and feels no force, so it adds no error. It must only not be counted.
    energy, forces = model.energy_and_forces(graph)
    energy_error = jnp.sum((energy - graph["energy"]) ** 2)
    force_error = jnp.sum((forces - graph["forces"]) ** 2)
    is_real = graph["owner"] < CLUSTERS
    clusters = jnp.max(graph["owner"] + 1, where=is_real, initial=0)
    return et.Mean(energy_error + force_error, clusters), {
        "energy_rmse": et.Mean(energy_error, clusters, finish=jnp.sqrt),
        "force_rmse": et.Mean(force_error, 3 * is_real.sum(), finish=jnp.sqrt),
        "clusters": et.Sum(clusters),
    }


def train(config: Config, layout: et.Layout | None = None) -> et.Result:
    optimizer = optax.adam(optax.cosine_decay_schedule(5e-3, config.steps))
    step = et.make_step(loss_fn, optimizer, layout=layout)
    state = step.init_from(lambda key: Potential(config.width, key), key=jax.random.key(0))
    loader, valid = make_loader(2000, config.packs, seed=0), make_loader(203, config.packs, seed=1)
    return et.fit(step, state, loader, config, valid=valid)


if __name__ == "__main__":
    with et.kit.exit_on_error():
        print(f"RMSE of the forces: {train(et.parse_config(Config)).valid['force_rmse']:.3f}")
