import collections
import dataclasses

import numpy as np
import pytest

from tests import user_models
from tests.helpers import flat, network_for, random_data
from tff_wide.runtimes import traces
from tff_wide.runtimes.problem import Problem
from tff_wide.settings import TrainingSettings
from tff_wide.training.measurements import Meter
from tff_wide.training.results import final_results
from tff_wide.training.trainer import Trainer

FIRST = TrainingSettings(
    model="tests.user_models:plain",
    algorithm="fedprox",
    dtype="float64",
    learning_rate=0.05,
    personalize="all",
)
OTHERS = {
    **{"model": user_models.plain, "seed": 1, "learning_rate": None, "eta0": 0.3, "threads": 3},
    **{"rounds": 2, "eval_every": 1, "final_eval_every": 1, "checkpoint_every": 1, "prox_mu": 0.8},
    **{"local_steps": 2, "personalize": "head", "personalize_steps": 3, "personalize_rate": 0.2},
}
DATA = random_data()


def results(settings, data, compiled, architecture):
    network = network_for(settings, data)
    trainer = Trainer(network, data, settings, compiled=compiled, architecture=architecture)
    with trainer.running() as advance:
        advance(1)
    final = final_results(trainer, Meter(trainer), list("abcd"))
    return flat(*trainer.state.weights, final.archives["test_outputs.npz"].values())


@pytest.mark.parametrize("compiled", [False, True])
def test_what_is_outside_the_graph_gives_the_same_with_and_without_sharing(compiled, monkeypatch):
    monkeypatch.setattr(traces, "_TRACES", collections.OrderedDict())
    first = results(FIRST, DATA, compiled, "shared")
    before = set(traces._TRACES)
    other = dataclasses.replace(FIRST, **OTHERS)
    data = dataclasses.replace(random_data(seed=1), class_weights=np.array([0.5, 1, 3]))
    shared = results(other, data, compiled, "shared")
    assert len(traces._TRACES.keys() - before) == 2  # which part the head is, and its steps
    assert np.array_equal(shared, results(other, data, compiled, None))
    assert not np.allclose(shared, first)


@pytest.mark.parametrize(
    "changes",
    [
        *({"loss": "mse"}, {"batch_size": 3}, {"local_epochs": 1}, {"client_optimizer": "adam"}),
        *({"momentum": 0.5}, {"weight_decay": 0.1}, {"clip_norm": 1}, {"augment": True}),
        *({"protocol": "authors"}, {"algorithm": "fedavgm"}, {"aggregator": "median"}),
        *({"learning_rate_decay": 0.5}, {"message": "top_k"}, {"clients_per_round": 2}),
        {"loss": lambda targets, outputs: outputs[:, 0]},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_what_is_in_the_graph_gets_a_trace_of_its_own(changes, monkeypatch):
    monkeypatch.setattr(traces, "_TRACES", collections.OrderedDict())
    network = network_for(FIRST, DATA)

    def trace(settings):
        problem = Problem(network, DATA, settings, "shared")
        return problem.shared_round(object, problem.start())

    assert trace(FIRST) is trace(FIRST) is not trace(dataclasses.replace(FIRST, **changes))
