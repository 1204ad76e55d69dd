import dataclasses
import itertools

from tests.helpers import flat, random_data
from tff_wide.backend import tf
from tff_wide.fields import setting
from tff_wide.models import adapters, keras_models
from tff_wide.models.assembly import assemble
from tff_wide.models.fingerprint import agree, fingerprint
from tff_wide.models.output_head import Head
from tff_wide.settings import TrainingSettings

layers = tf.keras.layers
SEED = tf.constant([1, 2], tf.int64)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScaledSettings(TrainingSettings):
    input_scaling: str = setting("none", "How the data was scaled.")

    def __post_init__(self):
        object.__setattr__(self, "model", TrainingSettings(model=self.model).model)


def settings_for(model, **changes):
    defaults = {"dtype": "float64", "width_factor": 1, "loss": "cross_entropy", "rounds": 1}
    return ScaledSettings(model=model, **defaults | changes)


def stack(make):
    """A model function from `make`, which gives the layers for a width factor."""
    return lambda k, shape, outputs: tf.keras.Sequential([tf.keras.Input(shape), *make(k)])


def before_head(make):
    """The same, with an output layer of three units after them."""
    return stack(lambda k: [*make(k), layers.Flatten(), layers.Dense(3)])


def network_of(model, data=None, **changes):
    return assemble(settings_for(model, **changes), data or random_data()).network


def all_differ(functions, shape=(5,)):
    """Whether no run of one of these model functions would take another for its own."""
    models = [keras_models.construct(settings_for(f), shape, 3) for f in functions]
    pairs = itertools.permutations(enumerate(fingerprint(model, shape) for model in models), 2)
    alike = [(i, j) for (i, a), (j, b) in pairs if agree(models[i], a, b)]
    assert not alike, alike
    return True


def keras_step(network, data):
    """The weights after Keras's own SGD step on all the training rows, at the rate 1/8."""
    model, adapter = network.model, adapters.of(network.model)

    def loss(y, outputs):
        logs = tf.math.log(outputs) if network.head is Head.ACTIVATION else outputs
        return -tf.reduce_sum(y * tf.nn.log_softmax(logs), axis=1)

    with adapter.building("float64", 0):
        model.compile(adapter.keras.optimizers.SGD(0.125), loss, run_eagerly=True)
        model.train_on_batch(data.x_train, data.y_train)
    return flat(model.get_weights())
