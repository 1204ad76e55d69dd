"""FedAvg as a plain PyTorch loop, doing the work of our round. It needs only torch.

Each line of standard input is a case as JSON, or `round`; the answer is the seconds taken.
"""

import math
from collections.abc import Callable

import torch
from torch import nn

from benchmarks.serving import serve


class Block(nn.Module):
    def __init__(self, channels: int, stride: int) -> None:
        super().__init__()
        self.activate = nn.Sequential(nn.BatchNorm2d(channels), nn.ReLU(inplace=True))
        self.branch = nn.Sequential(
            nn.Conv2d(channels, channels, 3, stride, 1, bias=False),
            nn.BatchNorm2d(channels),
            nn.ReLU(inplace=True),
            nn.Conv2d(channels, channels, 3, 1, 1, bias=False),
        )
        self.shortcut = nn.Conv2d(channels, channels, 1, stride, bias=False) if stride > 1 else None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        activated = self.activate(x)
        return self.branch(activated) + (x if self.shortcut is None else self.shortcut(activated))


def build(model: str, k: int, inputs: int) -> nn.Module:
    def dense(*sizes: int) -> list[nn.Module]:
        pairs = [(nn.Linear(sizes[i], sizes[i + 1]), nn.ReLU(True)) for i in range(len(sizes) - 1)]
        return [
            nn.Flatten(),
            *(layer for pair in pairs for layer in pair),
            nn.Linear(sizes[-1], 10),
        ]

    def convolution(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 5), nn.MaxPool2d(2), nn.ReLU(True)]

    if model == "fnn":
        return nn.Sequential(*dense(inputs, 8 * k, 8 * k))
    if model == "cnn":
        layers = [
            *convolution(3, 6 * k),
            *convolution(6 * k, 16 * k),
            *dense(400 * k, 120 * k, 84 * k),
        ]
    else:
        c = 16 * k
        layers = [nn.Conv2d(3, c, 3, 1, 1, bias=False), *(Block(c, s) for s in (1, 2, 2))]
        layers += [nn.BatchNorm2d(c), nn.ReLU(True), nn.AdaptiveAvgPool2d(1), *dense(c)]
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


def make_round(
    model: str, width_factor: int, shape: list[int], sizes: list[int], batch: int, rate: float
) -> Callable[[], float]:
    network, clients, steps = build(model, width_factor, math.prod(shape)), len(sizes), 5
    examples = sum(sizes)
    x = torch.randn(examples, *shape)
    y, members = torch.randint(10, (examples,)), torch.arange(examples).split(sizes)
    parameters = list(network.parameters())
    live = [t.data for t in (*parameters, *network.buffers()) if t.is_floating_point()]
    server, *local = ([t.clone() for t in live] for _ in range(clients + 1))

    def run_round() -> float:
        for own, indices in zip(local, members, strict=True):
            torch._foreach_copy_(live, server)
            if batch < len(indices):
                each = min(len(indices) // batch, steps)  # batches from one shuffle
                orders = [
                    torch.randperm(len(indices))[: each * batch] for _ in range(0, steps, each)
                ]
                batches = indices[torch.cat(orders)].view(-1, batch)[:steps]
            else:
                batches = indices.expand(steps, -1)
            for chosen in batches:
                inputs = x.index_select(0, chosen)
                outputs = network(inputs if model == "fnn" else inputs.permute(0, 3, 1, 2))
                gradients = torch.autograd.grad(
                    nn.functional.cross_entropy(outputs, y[chosen]), parameters
                )
                torch._foreach_add_(live[: len(parameters)], gradients, alpha=-rate)
            torch._foreach_copy_(own, live)
        torch._foreach_zero_(server)
        for own, size in zip(local, sizes, strict=True):
            torch._foreach_add_(server, own, alpha=size / examples)
        divergence = 0.0
        for own, size in zip(local, sizes, strict=True):
            torch._foreach_sub_(own, server)
            divergence += size * float(
                torch.stack(torch._foreach_norm(own[: len(parameters)])).norm()
            )
        return divergence / examples

    return run_round


if __name__ == "__main__":
    serve(make_round)
