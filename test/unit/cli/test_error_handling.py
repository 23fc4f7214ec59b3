"""Errors and warnings reach the terminal as single printable lines."""

import logging
import sys

import click
import pytest

from kod_proposals.cli.error_handling import run_command
from kod_proposals.errors import InputError, require_extra, to_printable_line


def test_control_characters_in_errors_and_warnings_are_escaped(capsys, monkeypatch):
    @click.command()
    def warn_and_fail():
        logging.getLogger("bag").warning("skipped %s", "/cam\x1b[2J")
        raise InputError("no images on /cam\x1b]0;title\x07\x9b\u202e")

    monkeypatch.setattr(sys, "argv", ["kod"])
    monkeypatch.setattr(logging.root, "handlers", [])
    with pytest.raises(SystemExit) as exit_info:
        run_command(warn_and_fail)
    assert exit_info.value.code == r"kod: no images on /cam\x1b]0;title\x07\x9b\u202e"
    assert capsys.readouterr().err == "kod: skipped /cam\\x1b[2J\n"


def test_printable_non_ascii_text_is_unchanged():
    assert to_printable_line("台所\u3000küche") == "台所\u3000küche"


def test_a_missing_module_is_reported_with_the_extra_that_installs_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    expected_message = r"--dask needs distributed: pip install '\.\[dask\]'"
    with pytest.raises(InputError, match=expected_message), require_extra("dask", "--dask"):
        import distributed  # noqa: F401
