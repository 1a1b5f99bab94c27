"""The default of `classify` for small images, its convnet with Muon, in PyTorch."""

import math

import torch
from torch import Tensor, nn

from benchmarks.fashion import shared
from benchmarks.fashion.with_torch import normed_conv, read

STEPS, WARMUP, DECAY_SHARE, BATCH_SIZE, RATE, MOMENTUM = 900, 50, 0.8, 128, 0.01, 0.8


class ConvNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(1, 16, 4, 2, 1, bias=False), nn.BatchNorm2d(16))
        sizes = (16, 32, 3, 2), (32, 32, 3, 1), (32, 64, 3, 2)
        self.layers = nn.ModuleList(normed_conv(*size) for size in sizes)
        self.head = nn.Linear(64 * 4 * 4, 10)
        nn.init.zeros_(self.head.weight)

    def forward(self, x: Tensor) -> Tensor:
        first, residual, last = self.layers
        x = first(self.stem(x).relu_()).relu_()
        return self.head(last((x + residual(x)).relu_()).relu_().flatten(1))


def orthogonal(update: Tensor) -> Tensor:
    """Five Newton-Schulz iterations, scaled to the size of Adam's updates. PyTorch's own Muon takes
    no kernels."""
    x = update.flatten(1) / (update.norm() + 1e-8)
    for _ in range(5):
        square = x @ x.T
        x = 3.4445 * x + (2.0315 * square @ square - 4.775 * square) @ x
    return 0.2 * math.sqrt(max(x.shape)) * x.view(update.shape)


def main() -> None:
    torch.manual_seed(0)
    model = ConvNet().to(memory_format=torch.channels_last)
    momenta = {layer[0].weight: torch.zeros_like(layer[0].weight) for layer in model.layers}
    groups = [
        {"params": [model.stem[0].weight, model.head.weight], "weight_decay": shared.DECAY},
        {"params": [x for x in model.parameters() if x.ndim == 1], "weight_decay": 0},
    ]
    adam = torch.optim.AdamW(groups, RATE, (MOMENTUM, 0.999), fused=True)
    criterion = nn.CrossEntropyLoss(label_smoothing=shared.SMOOTHING)

    x, y = read("train")
    order = torch.from_numpy(shared.training_order(len(x))).view(-1, BATCH_SIZE)
    for step, indices in enumerate(order[:STEPS]):
        rate = RATE * min(step / WARMUP, 1, (STEPS - step) / (STEPS - WARMUP) / DECAY_SHARE)
        model.zero_grad()
        criterion(model(x[indices]), y[indices]).backward()
        for group in adam.param_groups:
            group["lr"] = rate
        adam.step()
        with torch.no_grad():
            for weight, momentum in momenta.items():
                ahead = weight.grad.lerp(momentum.lerp_(weight.grad, 1 - MOMENTUM), MOMENTUM)
                weight -= rate * (orthogonal(ahead) + shared.DECAY * weight)
    x, y = read("t10k")
    with torch.inference_mode():
        logits = torch.cat([model.eval()(batch) for batch in x.split(BATCH_SIZE)])
    print((logits.argmax(1) == y).float().mean().item())


if __name__ == "__main__":
    main()
