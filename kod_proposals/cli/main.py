"""The `kod` command. Each subcommand imports its dependencies when it runs, so that `--help` is fast."""

import os
import signal

import click

from kod_proposals.cli.demo import demo
from kod_proposals.cli.error_handling import exit_for_signal, run_command
from kod_proposals.cli.evaluate import evaluate
from kod_proposals.cli.export import export
from kod_proposals.cli.frames import frames
from kod_proposals.cli.index import index
from kod_proposals.cli.propose import propose
from kod_proposals.cli.recognise import recognise
from kod_proposals.cli.review import review
from kod_proposals.cli.run import run
from kod_proposals.cli.store import store
from kod_proposals.cli.train import train


@click.group(
    commands=[run, propose, index, frames, evaluate, store, recognise, review, export, train, demo],
    context_settings={"show_default": True},
)
def kod() -> None:
    """Find the objects in a video, and list each once with its best crop."""


def main() -> None:
    """Configure the process, before NumPy and OpenCV are imported, and run `kod`."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # The matrices are small, and idle BLAS threads spin.
    os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")  # Its messages would duplicate the package's.
    # Reject an oversized image by its header, before it is decoded. This is `core.images.MAX_IMAGE_SIDE_PX`.
    os.environ.setdefault("OPENCV_IO_MAX_IMAGE_WIDTH", "16384")
    os.environ.setdefault("OPENCV_IO_MAX_IMAGE_HEIGHT", "16384")
    # SystemExit unwinds the stack, so temporary files are removed as after Ctrl-C.
    signal.signal(signal.SIGTERM, lambda signal_number, _: exit_for_signal(signal_number))
    run_command(kod)
