"""FedAvg in pfl's PyTorch simulator. In its favour, batches are ready and there is no divergence.

It needs pfl and torch. Each line of standard input is a case as JSON, or `round`; the answer is
the seconds taken.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator

import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.data import FederatedDataset
from pfl.data.dataset import Dataset
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Weighted
from pfl.model.pytorch import PyTorchModel

from benchmarks.serving import serve
from benchmarks.torch_loop import build

_STEPS = 5


class Client(Dataset):
    """Its rows are one batch, on which it takes every step."""

    def iter(self, _: int) -> Iterator[object]:
        return itertools.repeat(self.raw_data, _STEPS)


def make_round(
    model: str, width_factor: int, shape: list[int], sizes: list[int], batch: int, rate: float
) -> Callable[[], object]:
    network = build(model, width_factor, math.prod(shape))
    network.loss = lambda x, y: torch.nn.functional.cross_entropy(network(x), y)
    network.metrics = lambda x, y: {"loss": Weighted(network.loss(x, y).item(), 1)}
    clients = []
    for size in (min(size, batch) for size in sizes):
        x = torch.randn(size, *shape)
        x = x if model == "fnn" else x.permute(0, 3, 1, 2)
        clients.append(Client([x, torch.randint(10, (size,))]))
    data = FederatedDataset(clients.__getitem__, itertools.cycle(range(len(sizes))).__next__)
    run = functools.partial(
        FederatedAveraging().run,
        backend=SimulatedBackend(data, data, [WeightByDatapoints()]),
        model=PyTorchModel(network, torch.optim.SGD, torch.optim.SGD(network.parameters(), 1)),
        model_train_params=NNTrainHyperParams(batch, None, rate, local_num_steps=_STEPS),
        model_eval_params=NNEvalHyperParams(batch),
        send_metrics_to_platform=False,
    )
    rounds = itertools.count(1)  # it goes on to that round, and evaluates only in the first
    return lambda: run(NNAlgorithmParams(next(rounds), 10**9, len(sizes), 0))


if __name__ == "__main__":
    serve(make_round)
