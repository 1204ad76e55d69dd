import pytest

from tests.helpers import random_data
from tff_wide.models import run_costs
from tff_wide.models.size_counts import ModelSize
from tff_wide.settings import TrainingSettings

DATA = random_data(sizes=(3, 0, 7, 14))
SIZE = ModelSize(parameters=10**6, activations=1, forward_flops=10)


@pytest.mark.parametrize(
    ("changes", "vectors"),
    [
        ({"momentum": 0.9}, 2),
        ({"client_optimizer": "adam"}, 4),
        ({"algorithm": "fedadam"}, 4),
        ({"algorithm": "scaffold"}, 3 * 3 + 3 + 2),
        ({"algorithm": "local"}, 3 * 3 + 3),
        ({"aggregator": "median"}, 2 * 3),
        ({"personalize": "all"}, 3),
    ],
)
def test_memory_counts_the_vectors_that_a_method_keeps(changes, vectors):
    plain, more = (
        run_costs.training_memory(SIZE, TrainingSettings(threads=1, **c), DATA)
        for c in ({}, changes)
    )
    assert more - plain == vectors * 4 * SIZE.parameters
