"""Learns to read handwritten digits. Run `python examples/quickstart.py`."""

import equinox as eqx
import jax
import optax
from jaxtyping import Array, Float, PRNGKeyArray, Scalar, UInt8

import eqtrain as et


class Classifier(eqx.Module):
    hidden: eqx.nn.Linear
    output: eqx.nn.Linear

    def __init__(self, key: PRNGKeyArray) -> None:
        hidden_key, output_key = jax.random.split(key)
        self.hidden = eqx.nn.Linear(64, 128, key=hidden_key)
        self.output = eqx.nn.Linear(128, 10, key=output_key)

    def __call__(self, image: UInt8[Array, "8 8 1"]) -> Float[Array, "10"]:
        return self.output(jax.nn.relu(self.hidden(image.ravel() / 255)))


@et.per_example
def loss_fn(model: Classifier, example: dict, key: PRNGKeyArray) -> tuple[Scalar, dict]:
    logits = model(example["image"])
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, example["label"])
    return loss, {"accuracy": logits.argmax() == example["label"]}


train, valid = et.data.split(et.data.digits(), 0.2)
model_key, train_key = jax.random.split(jax.random.key(0))
step = et.make_step(loss_fn, optax.adamw(3e-3))  # Data parallel on all devices.
state = step.init(Classifier(model_key), key=train_key)
config = et.FitConfig(steps=1000, run_dir="runs/quickstart")  # Run it again, and it resumes.
result = et.fit(step, state, et.Loader(train, 64), config, valid=et.Loader(valid, 64))
print(f"Accuracy: {result.valid['accuracy']:.1%}")
