import numpy as np
import pytest

from tff_wide import plans, streams


def _released_batches(rng, members, settings):
    size, steps = settings.batch_size, settings.local_steps
    if not 0 < size < len(members):
        return members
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
        table, rows = plan(self, rounds, clients).table, []
        for round_, entries in zip(rounds, table, strict=True):
            for entry in entries:  # up to version 0.3, each client had a generator of its own
                position = streams.Stream.BATCHES, round_, int(entry[0])
                rng = streams.generator(self._settings.seed, *position)
                entry[5:] = rng.bit_generator.random_raw(2) // 4
                rows.append(_released_batches(rng, self._data.members[entry[0]], self._settings))
        return plans.Plans(table, np.concatenate(rows).astype(np.int32))

    monkeypatch.setattr(plans.Planner, "__call__", replanned)
