"""`kod propose`: writes proposals for still images."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from kod_proposals.cli import options
from kod_proposals.core.paths import PRESETS_DIRECTORY

if TYPE_CHECKING:
    from kod_proposals.parameters import Parameters

DEFAULT_PROPOSAL_COUNT = 200


@click.command()
@click.argument("input_paths", type=options.PATH_TYPE, nargs=-1, required=True, metavar="IMAGES...")
@click.option(
    "-o", "--output", "output_path", type=options.PATH_TYPE, required=True, metavar="FILE.json", help="The output file."
)
@click.option(
    "-n",
    "proposal_count",
    type=int,
    help=f"The maximum number of proposals per image.  [default: {DEFAULT_PROPOSAL_COUNT}]",
)
@options.method
@options.database
@click.option(
    "--explain",
    "debug_image_path",
    type=options.PATH_TYPE,
    metavar="FILE.png",
    help="For --method transfer: visualise the first image's query.",
)
@options.preset
@options.overrides
def propose(
    input_paths: tuple[Path, ...],
    output_path: Path,
    proposal_count: int | None,
    method: str | None,
    database: str | None,
    debug_image_path: Path | None,
    preset: str,
    overrides: tuple[str, ...],
) -> None:
    """Write ranked boxes for image files, or for directories of them."""
    from concurrent.futures import ThreadPoolExecutor

    import cv2
    from tqdm import tqdm

    from kod_proposals.codecs.image import read_image
    from kod_proposals.core.atomic_write import check_output_path
    from kod_proposals.proposing.proposer import Proposer
    from kod_proposals.results.proposal_file import PROPOSAL_FILE_SIGNATURE, write_proposals

    cv2.setNumThreads(1)
    all_overrides = options.add_option_overrides(overrides, count=proposal_count, method=method, database=database)
    parameters = _load_parameters_with_default_count(preset, all_overrides)
    check_output_path(output_path, PROPOSAL_FILE_SIGNATURE)
    proposer = Proposer(parameters.proposer)
    image_paths = _list_image_paths(input_paths)
    if debug_image_path:
        from kod_proposals.proposing.transfer.debug_image import write_debug_image

        write_debug_image(read_image(image_paths[0]), parameters.proposer, debug_image_path)
    with ThreadPoolExecutor(parameters.tracker.threads) as pool:
        results = pool.map(lambda path: proposer.update(read_image(path)), image_paths)
        results_with_progress = tqdm(results, total=len(image_paths), unit="image", disable=None)
        write_proposals(output_path, zip(_make_image_names(image_paths), results_with_progress, strict=True))


def _load_parameters_with_default_count(preset: str, overrides: list[str]) -> "Parameters":
    """DEFAULT_PROPOSAL_COUNT replaces a shipped preset's count. A custom preset and `overrides` take precedence."""
    from kod_proposals.presets import find_preset_path, load_parameters, read_parameter_names

    is_custom_preset = find_preset_path(preset).parent != PRESETS_DIRECTORY
    if is_custom_preset and "proposer.count" in read_parameter_names(preset):
        return load_parameters(preset, overrides)
    return load_parameters(preset, [f"count={DEFAULT_PROPOSAL_COUNT}", *overrides])


def _list_image_paths(input_paths: tuple[Path, ...]) -> list[Path]:
    from kod_proposals.datasets.layouts import list_dataset_images
    from kod_proposals.io.image_listing import list_images

    image_paths: list[Path] = []
    for path in input_paths:
        image_paths += list_dataset_images(path) if path.is_dir() else list_images(path)
    return image_paths


def _make_image_names(image_paths: list[Path]) -> list[str]:
    """Return the file names if they are unique, and the paths otherwise."""
    file_names = [path.name for path in image_paths]
    if len(set(file_names)) == len(file_names):
        return file_names
    return [str(path) for path in image_paths]
