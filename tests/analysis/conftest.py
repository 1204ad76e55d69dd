import pytest

from analysis.workers.pool import open_pool


@pytest.fixture(scope="module")
def pool():
    """One worker for a module's tests, so that TensorFlow is imported once."""
    with open_pool(1, None) as opened:
        yield opened
