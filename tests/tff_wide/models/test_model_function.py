"""Functions that cannot serve as they are, and what the user is told."""

import pytest

import analysis
from tests.helpers import random_data
from tests.tff_wide.models.common import network_of, settings_for
from tff_wide.backend import tf
from tff_wide.errors import UserError
from tff_wide.models.assembly import assemble


@pytest.mark.parametrize("function", [lambda: 0, lambda shape: 0, lambda k, s, n, rate: 0])
def test_the_wanted_arguments_are_named(function):
    with pytest.raises(UserError, match=r"three arguments \(width_factor, input_shape, outputs\)"):
        network_of(function)


def test_several_inputs_are_refused(keras):
    def functional(k, shape, outputs):
        inputs = {name: keras.Input(shape, name=name) for name in "ab"}
        return keras.Model(inputs, keras.layers.Dense(outputs)(inputs["a"] + inputs["b"]))

    class Pair(keras.Model):
        def call(self, left, right):
            return left + right

    for model in (functional, lambda *_: Pair()):
        with pytest.raises(UserError, match="has several inputs, and a model gets one"):
            network_of(model)


def test_a_required_training_argument_is_no_input():
    class Own(tf.keras.Model):
        def __init__(self, k, shape, outputs):
            super().__init__()
            self.head = tf.keras.layers.Dense(outputs)

        def call(self, x, training):
            return self.head(x)

    assert network_of(Own).parameters == 18


@pytest.mark.parametrize(
    ("shape", "kinds", "advice"),
    [
        ((6, 3, 1), ["Conv1D", "GlobalMaxPooling1D"], "add --sequences"),
        ((6, 3, 1), ["SimpleRNN"], "add --sequences"),
        ((6,), ["Conv1D", "Flatten"], "add --input_shape=6,1 --sequences"),
        ((6, 3), ["Conv2D", "Flatten"], "leave out --sequences"),
    ],
)
def test_the_flags_that_give_the_wanted_shape_are_named(keras, shape, kinds, advice):
    def model(k, shape, outputs):
        sizes = {"Conv1D": (4, 2), "Conv2D": (4, 2), "SimpleRNN": (4,)}
        body = [getattr(keras.layers, kind)(*sizes.get(kind, ())) for kind in kinds]
        return keras.Sequential([keras.Input(shape), *body, keras.layers.Dense(outputs)])

    with pytest.raises(UserError, match=f"(?s)could not be built.*{advice}"):
        network_of(model, random_data(shape))


def test_a_conv1d_that_runs_along_the_features_is_refused():
    def model(k, shape, outputs):
        layers = tf.keras.layers
        return tf.keras.Sequential([layers.Conv1D(4, 2), layers.Flatten(), layers.Dense(outputs)])

    with pytest.raises(UserError, match=r"grey images.*--sequences.*--input_shape=6,3,1"):
        assemble(settings_for(model), random_data((6, 3, 1)))
    assert assemble(settings_for(model), random_data((6, 1))).network.parameters


def test_trainable_weights_of_another_precision_are_refused(keras):
    def model(k, shape, outputs):
        return keras.Sequential(
            [keras.layers.Dense(4, dtype="float32"), keras.layers.Dense(outputs)]
        )

    with pytest.raises(UserError, match="trainable weights are float32"):
        network_of(model)


def deep(k, shape, outputs, depth, activation="relu"):
    hidden = [tf.keras.layers.Dense(4 * k, activation) for _ in range(depth)]
    return tf.keras.Sequential([*hidden, tf.keras.layers.Dense(outputs)])


def test_model_args_reach_the_function_and_make_another_family():
    runs = [
        assemble(settings_for(deep, model_args=text, width_factor=2), random_data())
        for text in ("depth:1", "depth:2", "activation:tanh,depth:2")
    ]
    assert [run.network.parameters for run in runs] == [75, 147, 147]
    assert len({run.family_hash for run in runs}) == 3


@pytest.mark.parametrize(
    ("text", "name"), [("depth:1,rate:2", "rate"), ("activation:elu", "depth")]
)
def test_an_unknown_or_a_missing_model_argument_is_named(text, name):
    with pytest.raises(UserError, match=f"--model_args.*argument:? '{name}'") as refusal:
        network_of(deep, model_args=text)
    assert refusal.value.notice.code == "model_arguments"


def test_a_run_with_model_args_loads_with_its_function_and_without(blobs, tmp_path):
    analysis.train(
        analysis.Settings(dataset=blobs, model=deep, model_args="depth:3", rounds=1), tmp_path
    )
    for given in (None, deep):
        assert len(analysis.load_model(tmp_path, given).keras_model.layers) == 4
