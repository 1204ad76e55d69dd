import numpy as np
import pytest
import scipy.special

from analysis.theory.linearization import Linearization
from analysis.theory.ntk import EmpiricalNTK
from tests.helpers import flat, random_data, trained
from tests.tff_wide.models.common import SEED, layers, network_of, settings_for, stack
from tff_wide.backend import tf
from tff_wide.errors import UserError


def ending(*make, units=3, activation=None):
    return stack(
        lambda k: [layers.Dense(4, "tanh"), layers.Dense(units, activation), *(f() for f in make)]
    )


def operation(k, shape, outputs):
    body = ending()(k, shape, outputs)
    return tf.keras.Model(body.input, {"scores": tf.nn.softmax(body.output)})


class Subclassed(tf.keras.Model):
    def __init__(self, k, shape, outputs):
        super().__init__()
        self.body = ending()(k, shape, outputs)

    @tf.function
    def call(self, x):
        return tf.math.sigmoid(self.body(x))


def lambda_layer(function):
    return lambda: layers.Lambda(function)


FORMS = {
    "softmax": ending(activation="softmax"),
    "sigmoid": ending(activation="sigmoid"),
    "layer": ending(layers.Softmax),
    "reshaped": ending(
        lambda: layers.Reshape((1, 3)), lambda: layers.Activation("softmax"), layers.Flatten
    ),
    "operation": operation,
    "subclassed": Subclassed,
    "function": ending(lambda_layer(lambda z: tf.function(tf.nn.softmax)(z))),
    "by hand": ending(lambda_layer(lambda z: tf.exp(z) / tf.reduce_sum(tf.exp(z), 1, True))),
    "sigmoid by hand": ending(lambda_layer(lambda z: 1 / (1 + tf.exp(-z)))),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_final_activation_is_skipped(form):
    x = tf.constant(random_data().x_train)

    def loss_and_gradient(network):
        weights = network.initial_weights()
        with tf.GradientTape() as tape:
            tape.watch(weights)
            both = network.predict(weights, x) + network.train(weights, x, SEED)[0]
            loss = tf.nn.log_softmax(both)[:, 0]
        return flat([loss], tape.gradient(loss, weights.trainable))

    expected = loss_and_gradient(network_of(ending()))
    np.testing.assert_allclose(loss_and_gradient(network_of(FORMS[form])), expected, atol=1e-11)


@pytest.mark.parametrize(("activation", "loss"), [("sigmoid", "mse"), ("relu", "cross_entropy")])
def test_other_outputs_are_left_alone(activation, loss):
    network, x = network_of(ending(activation=activation), loss=loss), random_data().x_train
    assert np.array_equal(network.predict(network.initial_weights(), x), network.model(x))


def test_dropout_after_a_softmax_is_refused():
    with pytest.raises(UserError, match="changes its probabilities"):
        network_of(ending(lambda: layers.Dropout(0.5), activation="softmax"))


def test_saturated_logits_survive():
    network, x = network_of(FORMS["softmax"]), random_data().x_train
    *body, _ = network.model.get_weights()
    outputs = network.predict(network.from_keras([*body, np.array([900.0, 0, -900])]), x)
    np.testing.assert_allclose(outputs, np.tile([900, 0, -900], (len(x), 1)), atol=5)


@pytest.mark.parametrize("activation", ["sigmoid", None])
def test_one_unit_trains_as_binary_cross_entropy(activation):
    data, model = random_data(outputs=2), ending(units=1, activation=activation)
    network = network_of(model, data)
    settings = settings_for(model, local_steps=1, batch_size=0)
    result = network.to_keras(trained(settings, data, network).state.weights)
    with tf.GradientTape() as tape:
        p = network.model(data.x_train)[:, 0]
        p = p if activation else tf.sigmoid(p)
        loss = -tf.reduce_mean(tf.math.log(tf.where(data.y_train[:, 1] == 1, p, 1 - p)))
    gradient = flat(tape.gradient(loss, network.model.weights))
    expected = flat(network.model.get_weights()) - 0.1 * gradient
    np.testing.assert_allclose(flat(result), expected, rtol=0, atol=1e-13)
    logits = network.predict(network.initial_weights(), data.x_train)
    np.testing.assert_allclose(scipy.special.softmax(logits, axis=1)[:, 1], p, rtol=1e-12)
    assert (network.outputs, network.width) == (2, 4)


def test_one_unit_may_be_squeezed():
    data = random_data(outputs=2)
    squeezed, column = (
        network_of(ending(*last, units=1, activation="sigmoid"), data)
        for last in ([lambda: layers.Reshape(())], [])
    )
    weights = column.initial_weights()
    assert np.array_equal(*(n.predict(weights, data.x_test) for n in (squeezed, column)))


def test_one_unit_is_refused_where_it_cannot_serve():
    with pytest.raises(UserError, match="always 1"):
        network_of(ending(units=1, activation="softmax"), random_data(outputs=2))
    with pytest.raises(UserError, match=r"\(None, 3\)"):
        network_of(ending(units=1, activation="sigmoid"))


def test_kernels_and_steps_see_the_logits():
    data = random_data()
    bare, squashed = network_of(ending()), network_of(FORMS["softmax"])

    def quantities(network):
        weights = trained(settings_for("fnn"), data, network).state.weights
        kernel = EmpiricalNTK(network)(weights, data.x_test)
        linear = Linearization(network).linear_outputs(weights, data.x_test)
        return flat(weights.trainable, [kernel, linear])

    assert len(squashed.plain_layers) == 2
    np.testing.assert_allclose(quantities(squashed), quantities(bare), rtol=0, atol=1e-12)
