import collections

import numpy as np
import psutil
import pytest

import analysis
from tests.helpers import flat
from tff_wide.backend import tf, tff


@pytest.mark.parametrize(
    "changes",
    [
        {
            "algorithm": "fedavgm",
            "local_epochs": 1,
            "learning_rate_decay": 0.5,
            "class_weight": "0:3,2:0.5",
        },
        {"algorithm": "scaffold", "clients_per_round": 2},
        {
            "message": "outputs",
            "anchors": "validation",
            "validation_fraction": 0.2,
            "message_size": 9,
        },
    ],
    ids=str,
)
@pytest.mark.tff
def test_the_process_gives_the_weights_of_train_on_tffs_executor(blobs, tmp_path, changes):
    from tff_wide.runtimes import native

    settings = analysis.Settings(
        dataset=blobs, partition="natural", dtype="float64", batch_size=5, rounds=4, **changes
    )
    analysis.train(settings, tmp_path)
    experiment = analysis.Experiment(settings)
    process = experiment.process()
    assert isinstance(process, tff.templates.IterativeProcess)
    with native.worker_context() as context, tff.framework.get_context_stack().install(context):
        state = process.initialize()
        for round_ in range(1, 5):
            state = process.next(state, experiment.client_data(round_))
    with analysis.context():
        lowered = process.initialize()
        for round_ in range(1, 5):
            lowered = process.next(lowered, experiment.client_data(round_))
    assert type(lowered) is type(state)
    for ours, theirs in zip(*map(tf.nest.flatten, (lowered, state)), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-12)
    final = experiment.load_weights(tmp_path / "final_weights.npz")
    np.testing.assert_allclose(flat(*state.weights), flat(*final), rtol=0, atol=1e-12)
    if changes.get("algorithm") == "scaffold":  # the clients' controls
        assert [table.shape for table in state.memory] == [(4, *w.shape) for w in final.trainable]


@pytest.mark.tff
def test_with_no_context_the_process_opens_no_port_and_starts_no_worker(blobs, monkeypatch):
    experiment = analysis.Experiment(analysis.Settings(dataset=blobs, clients=2))
    process, before = experiment.process(), set(psutil.Process().net_connections())
    monkeypatch.setattr("subprocess.Popen", None)
    state = process.next(process.initialize(), experiment.client_data(1))
    assert not np.allclose(flat(*state.weights), flat(*experiment.initial_weights))
    assert set(psutil.Process().net_connections()) <= before


def test_the_context_takes_dicts_and_refuses_an_unknown_number_of_clients():
    at_clients = tff.FederatedType(collections.OrderedDict(b=np.float32, a=np.float32), tff.CLIENTS)
    mean = tff.federated_computation(lambda x: tff.federated_mean(x), at_clients)
    echo = tff.federated_computation(
        lambda x: tff.federated_sum(tff.federated_broadcast(x)),
        tff.FederatedType(np.float32, tff.SERVER),
    )
    with analysis.context():
        assert mean([{"a": 1.0, "b": 10.0}, {"a": 3.0, "b": 30.0}]) == {"a": 2, "b": 20}
        with pytest.raises(analysis.UserError, match="their number is unknown"):
            echo(2.0)
