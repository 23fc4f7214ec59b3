"""A path on the command line may begin with a `~` that no shell has expanded."""

import json
from contextlib import closing

import click
import pytest
from click.testing import CliRunner

from kod_proposals.cli import options
from kod_proposals.cli.main import kod
from kod_proposals.consolidator import Consolidator
from kod_proposals.parameters import ConsolidatorParameters


@pytest.fixture(autouse=True)
def home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def create_store(store_path):
    with closing(Consolidator(ConsolidatorParameters(store=store_path), source="first.mp4")) as consolidator:
        consolidator.finish()


def list_parameter_types(command):
    """Return the type of each argument and option of `command` and its subcommands, with tuples flattened."""
    parameter_types = []
    for parameter in command.params:
        parameter_types += parameter.type.types if isinstance(parameter.type, click.Tuple) else [parameter.type]
    for subcommand in getattr(command, "commands", {}).values():
        parameter_types += list_parameter_types(subcommand)
    return parameter_types


@pytest.mark.parametrize(("store_path", "expected_file_name"), [("~/a.store", "a.store"), ("~a.store", "~a.store")])
def test_a_store_is_written_and_read_at_a_path_with_a_tilde(home_directory, store_path, expected_file_name):
    create_store(store_path)
    assert (home_directory / expected_file_name).is_file()
    result = CliRunner().invoke(kod, ["store", "runs", store_path])
    assert result.exit_code == 0, result.output
    assert json.loads(result.stdout)["source"] == "first.mp4"


def test_every_path_parameter_has_a_type_that_expands_the_tilde():
    path_types = {
        parameter_type for parameter_type in list_parameter_types(kod) if isinstance(parameter_type, click.Path)
    }
    assert path_types == {options.PATH_TYPE, options.EXISTING_PATH_TYPE, options.EXISTING_FILE_TYPE}
