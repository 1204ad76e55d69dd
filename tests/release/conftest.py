import numpy as np
import pytest

from tff_wide import plans, streams


def _released_batches(members, settings, round_, client):
    """Up to version 0.3, each client drew its batches from a generator of its own."""
    size, steps = settings.batch_size, settings.local_steps
    if not 0 < size < len(members):
        return members
    rng = streams.generator(settings.seed, streams.Stream.BATCHES, round_, client)
    rng.bit_generator.random_raw(2)
    if settings.local_epochs:
        filling = np.full(-len(members) % size, plans.NO_EXAMPLE)
        return np.ravel(
            [[*rng.permutation(members), *filling] for _ in range(settings.local_epochs)]
        )
    per_pass = len(members) // size
    counts = [min(per_pass, steps - done) * size for done in range(0, steps, per_pass)]
    return np.concatenate([rng.choice(members, count, replace=False) for count in counts])


@pytest.fixture
def released_batches(monkeypatch):
    """With these, today's round must take a stored checkpoint to where the release took it."""
    plan = plans.Planner.__call__

    def replanned(self, rounds, clients=None):
        table, _ = plan(self, rounds, clients)
        rows = [
            _released_batches(self._data.members[client], self._settings, round_, client)
            for round_, cohort in zip(rounds, table[..., 0].tolist(), strict=True)
            for client in cohort
        ]
        return plans.Plans(table, np.concatenate(rows).astype(np.int32))

    monkeypatch.setattr(plans.Planner, "__call__", replanned)
