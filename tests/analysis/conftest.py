import pytest


@pytest.fixture(scope="module")
def pool(warm_pool):
    """The session's worker, so that TensorFlow is imported once."""
    return warm_pool()
