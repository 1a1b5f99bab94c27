import os

import numpy as np

from benchmarks.tasks import DECAY, EPSILON, RATE, Contender, Task


def contend(task: Task) -> Contender:
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    given, first = task.model.layers, task.batches[0]
    layers = [keras.layers.Dense(x.out_features, None if x is given[-1] else "tanh") for x in given]
    model = keras.Sequential([keras.Input(first["x"].shape[1:]), *layers])
    model.set_weights([np.array(array) for x in given for array in (x.weight.T, x.bias)])
    # Keras adds epsilon before it corrects the bias, so that its first steps are a little smaller.
    model.compile(keras.optimizers.AdamW(RATE, DECAY, epsilon=EPSILON), "mse")
    x, y = (np.concatenate([batch[name] for batch in task.batches]) for name in "xy")
    return Contender(
        lambda: model.fit(x, y, len(first["x"]), shuffle=False, verbose=0),
        lambda: float(np.mean((model(first["x"]) - first["y"]) ** 2)),
    )
