import pytest

from tff_wide.errors import UserError
from tff_wide.settings import TrainingSettings

INFINITE = {"width_factor": "inf", "eta0": 1}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"local_epochs": 1, "local_steps": 2}, "--local_epochs and --local_steps"),
        ({"client_optimizer": "adam", "momentum": 0.9}, "--momentum belongs"),
        ({"client_optimizer": "adam", "algorithm": "scaffold"}, "adam.*--algorithm=scaffold"),
        ({"client_optimizer": "adam", "algorithm": "fednova"}, "adam.*--algorithm=fednova"),
        ({"learning_rate_decay": 1.1}, "--learning_rate_decay must be at most 1"),
        ({"width_factor": "inf"}, "needs --eta0"),
        (INFINITE | {"clip_norm": 1}, "--clip_norm"),
        (INFINITE | {"client_optimizer": "adam"}, "--client_optimizer=adam"),
        (INFINITE | {"algorithm": "fedadam"}, "--algorithm=fedadam"),
        (INFINITE | {"augment": True}, "--augment"),
        (INFINITE | {"init": "fan_out"}, "--init=fan_out"),
        (INFINITE | {"model": "resnet"}, "--normalization=batch"),
    ],
    ids=str,
)
def test_a_combination_with_no_meaning_is_refused_by_name(values, message):
    with pytest.raises(UserError, match=message):
        TrainingSettings(**values)


@pytest.mark.parametrize(
    ("values", "idle"),
    [
        ({"kernel_rank": 9}, ["--kernel_rank"]),
        (INFINITE | {"kernel_rank": 9, "weight_decay": 0.1}, ["--weight_decay"]),
        (INFINITE | {"kernel_width_factor": 9}, ["--kernel_width_factor"]),
        (INFINITE | {"kernel_width_factor": 9, "activation": "tanh"}, []),
    ],
    ids=str,
)
def test_settings_that_the_width_leaves_idle_are_named(values, idle):
    assert [sentence.split()[0] for sentence in TrainingSettings(**values).idle_flags()] == idle


@pytest.mark.parametrize(
    ("given", "text"),
    [
        (" dropout:0.10, depth: 3", "depth:3,dropout:0.1"),
        ("sizes:(4,2),kind:relu,wide:true", "kind:relu,sizes:(4, 2),wide:True"),
        ({"kind": "3", "note": "a b", "last": None}, "kind:'3',last:None,note:'a b'"),
        ({}, None),
    ],
)
def test_a_models_arguments_have_one_spelling(given, text):
    settings = TrainingSettings(model="mine:build", model_args=given)
    assert settings.model_args == text
    assert settings == TrainingSettings(model="mine:build", model_args=settings.model_arguments)


@pytest.mark.parametrize("given", ["depth", "depth:1,depth:2", {"f": print}, {"a b": 1}, "a:"])
def test_arguments_that_cannot_be_stored_are_refused(given):
    with pytest.raises(UserError, match="--model_args"):
        TrainingSettings(model="mine:build", model_args=given)
