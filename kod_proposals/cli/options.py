"""Path types and options that several commands use."""

from pathlib import Path
from typing import Any

import click

from kod_proposals.core.paths import expand_user_path


class _ExpandedPath(click.Path):
    """A path with `~` expanded. A shell does not expand it in `--output=~/out` or between quotes."""

    def convert(self, value: Any, parameter: click.Parameter | None, context: click.Context | None) -> Any:
        return super().convert(expand_user_path(value), parameter, context)


PATH_TYPE = _ExpandedPath(path_type=Path)
EXISTING_PATH_TYPE = _ExpandedPath(exists=True, path_type=Path)
EXISTING_FILE_TYPE = _ExpandedPath(exists=True, dir_okay=False, path_type=Path)

store_path = click.argument("store_path", type=EXISTING_FILE_TYPE, metavar="FILE")
output_directory = click.option(
    "-o", "--output", type=PATH_TYPE, required=True, metavar="DIR", help="The output directory."
)

# These are strings, since they may be names or parameter values. The code that opens such a file expands its `~`.
preset = click.option("--preset", default="default", metavar="NAME|FILE", help="default, thorough, paper, or a file.")
overrides = click.option("--set", "overrides", multiple=True, metavar="NAME=VALUE", help="Override one parameter.")
method = click.option("--method", metavar="learned|saliency|transfer", help="Override the preset's proposal method.")
database = click.option("--database", metavar="FILE", help="For --method transfer: a database from `kod index`.")
topic = click.option("--topic", help="A bag's image topic, if it has several.")
topics = click.option("--topic", multiple=True, help="A bag's image topic; repeat it for several cameras.")
depth = click.option(
    "--depth", multiple=True, metavar="TOPIC", help="A bag's aligned depth topic, if it is not detected."
)
poses = click.option("--poses", metavar="TOPIC|FILE", help="A bag's odometry or pose topic, or a TUM trajectory file.")
calibration = click.option("--calibration", metavar="FILE", help="For a video or images: a ROS camera file, or JSON.")


def add_option_overrides(overrides: tuple[str, ...], **option_values: object) -> list[str]:
    """Return `overrides`, followed by `NAME=VALUE` for each option that is set. An option has its parameter's name."""
    return [*overrides, *(f"{name}={value}" for name, value in option_values.items() if value is not None)]
