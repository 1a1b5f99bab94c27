"""Models whose arithmetic is what takes the time."""

from collections.abc import Iterator

from benchmarks import loops, tasks
from benchmarks.measuring import Figure, sized


def figures() -> Iterator[Figure]:
    mlp = tasks.mlp(sized(512, 4096), layers=5, batch_size=sized(256, 4096), steps=60)
    yield from loops.compare(mlp, loops.OURS | loops.USUAL, loops.PEERS)
    sizes = {"side": sized(64, 224), "batch_size": sized(32, 128), "steps": sized(10, 50)}
    for name, options in {
        sized("resnet10", "resnet34"): {"symmetric_padding": True},
        "vit_ti_patch16": sized({"depth": 4}, {}),
    }.items():
        task = tasks.image_model(name, **sizes, **options)
        yield from loops.compare(task, loops.OURS, {"PyTorch": "torch"})
