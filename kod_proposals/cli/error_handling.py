"""Runs a command so that each user-facing error and each warning is one line on standard error."""

import logging
import signal
import sys
from typing import NoReturn

import click

from kod_proposals.errors import USER_FACING_ERRORS, to_printable_line

USAGE_EXIT_CODE = 2
SIGNAL_EXIT_CODE_OFFSET = 128


class _SingleLineFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return _format_message(record.getMessage())


def run_command(command: click.Command) -> None:
    """Run `command` with the process's arguments. On a user-facing error, exit without a traceback."""
    handler = logging.StreamHandler()
    handler.setFormatter(_SingleLineFormatter())
    logging.basicConfig(handlers=[handler])
    try:
        command(standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(USAGE_EXIT_CODE)
    except click.ClickException as error:
        sys.exit(_format_message(error.format_message()))
    except USER_FACING_ERRORS as error:
        sys.exit(_format_message(error))
    except click.Abort as error:
        if isinstance(error.__cause__, EOFError):  # Click assumes Ctrl-D, but the cause is a truncated file.
            sys.exit(_format_message(f"a file ends too early: {error.__cause__}"))
        exit_for_signal(signal.SIGINT)


def exit_for_signal(signal_number: int) -> NoReturn:
    """Exit with the status that a shell reports for a process that this signal has terminated."""
    sys.exit(SIGNAL_EXIT_CODE_OFFSET + signal_number)


def _format_message(message: object) -> str:
    return f"kod: {to_printable_line(message)}"
