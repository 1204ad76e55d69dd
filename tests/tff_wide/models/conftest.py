import pytest

from tff_wide.backend import tf


@pytest.fixture(params=["Keras 2", "Keras 3"])
def keras(request):
    return tf.keras if request.param == "Keras 2" else pytest.importorskip("keras", minversion="3")
