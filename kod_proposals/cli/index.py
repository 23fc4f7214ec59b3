"""`kod index`: builds a database for the transfer method."""

from pathlib import Path

import click

from kod_proposals.cli import options


@click.command()
@click.argument("dataset_path", type=options.PATH_TYPE, metavar="DATASET")
@click.option(
    "-o",
    "--output",
    "database_path",
    type=options.PATH_TYPE,
    required=True,
    metavar="FILE",
    help="The database to create or extend.",
)
@click.option("--feature", type=click.Choice(["deep", "gist", "hog"]), help="The retrieval feature.  [default: deep]")
@click.option("--input", "input_path", type=options.PATH_TYPE, help="A run's input, if it has moved.")
def index(dataset_path: Path, database_path: Path, feature: str | None, input_path: Path | None) -> None:
    """Build a database for --method transfer.

    DATASET is a VOC directory, a COCO JSON file, a directory with label images, or a directory from `kod run`.
    """
    from tqdm import tqdm

    from kod_proposals.datasets.annotated import read_annotated_images
    from kod_proposals.proposing.transfer.database import add_images

    images, image_count = read_annotated_images(dataset_path, input_path)
    images_with_progress = tqdm(images, total=image_count, unit="image", disable=None)
    added_count, total_count = add_images(database_path, images_with_progress, feature)
    click.echo(f"{added_count} images read; {database_path} holds {total_count}")
