"""The flags that all commands share, without starting a process."""

import pytest
from absl import flags

from analysis.reporting.text.commands import grid_flag
from binaries.common import cli, sweeping
from tff_wide.errors import UserError


def parsed(*arguments):
    values = flags.FlagValues()
    cli.settings_flags(values)
    sweeping.sweep_flags(values)
    values(["tff-wide", *cli.with_flag_files(arguments)])
    return values


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_flag_file_is_read_as_editors_save_it(encoding, tmp_path):
    path = tmp_path / "flags.txt"
    lines = ["--label_column=Größe ", "# a note", "", f"--flagfile={path}", "--rounds=3"]
    path.write_bytes("\r\n".join(lines).encode(encoding))
    given = cli.given_settings(parsed("--flagfile", str(path), "--rounds=4"))
    assert given == {"label_column": "Größe", "rounds": "4"}


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_a_flag_file_in_another_encoding_is_refused(encoding, tmp_path):
    (path := tmp_path / "flags.txt").write_bytes("--label_column=Größe".encode(encoding))
    with pytest.raises(UserError, match=r"--flagfile=.* is not UTF-8"):
        parsed(f"--flagfile={path}")


@pytest.mark.parametrize("steps", ["--local_steps=5", "--grid=local_steps=5"])
def test_epochs_and_steps_are_refused_together_even_at_the_default(steps):
    values = parsed("--local_epochs=1", steps)
    with pytest.raises(UserError, match="both set a round's length"):
        sweeping.grid(values)


def test_an_idle_flag_is_named_even_at_its_default(caplog):
    cli.run_settings(parsed("--alpha=0.1", "--rounds=100"))
    assert [message.partition(",")[0] for message in caplog.messages] == [
        "--alpha has no effect without a Dirichlet --partition."
    ]


def test_plus_joins_the_items_of_any_list_in_a_grid():
    axes = sweeping.grid(parsed("--grid=categorical_columns=a+b,c", "--grid=eta0=1e+3"))
    assert axes == {"categorical_columns": ["a,b", "c"], "eta0": ["1e+3"]}


def test_a_repeated_flag_adds_columns_and_never_drops_a_value():
    given = cli.given_settings(parsed("--ignore_columns=a,b", "--ignore_columns=c"))
    assert given == {"ignore_columns": "a,b,c"}
    for flag, remedy in (("--dataset=a.csv", "folder"), ("--classes=1,2", "commas")):
        with pytest.raises(UserError, match=f"several times.*{remedy}"):
            cli.given_settings(parsed(flag, flag))


def test_a_models_list_arguments_go_through_a_suggested_command():
    flag = grid_flag("model.hidden", [(16, 32), [8], 4])
    axes = sweeping.grid(parsed(flag, "--grid=model_args=a:[1, 2]+b:3,a:4"))
    assert axes == {"model.hidden": ["(16, 32)", "[8]", "4"], "model_args": ["a:[1, 2],b:3", "a:4"]}
