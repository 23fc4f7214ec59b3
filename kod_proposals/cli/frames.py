"""`kod frames`: extracts frames for labelling."""

from pathlib import Path

import click

from kod_proposals.cli import options
from kod_proposals.errors import InputError


@click.command()
@click.argument("input_path", type=options.PATH_TYPE, metavar="INPUT")
@options.output_directory
@click.option("--every", "frame_stride", default=30, type=click.IntRange(1), help="Extract one in this many frames.")
@options.topic
def frames(input_path: Path, output: Path, frame_stride: int, topic: str | None) -> None:
    """Extract frames for labelling, each named after its frame number."""
    from tqdm import tqdm

    from kod_proposals.codecs.image import encode_image
    from kod_proposals.io.inputs import open_input
    from kod_proposals.io.recording import InputOptions

    recording = open_input(input_path, InputOptions(topic))
    # Label images have the same names as their frames, so an existing file may be a user's labels.
    if any(output.glob("[0-9]*.png")):
        raise InputError(f"{output} already holds numbered images; choose another output directory")
    output.mkdir(parents=True, exist_ok=True)
    numbered_shots = tqdm(recording.enumerate_frames(), total=recording.frame_count, unit="frame", disable=None)
    for frame_number, shot in numbered_shots:
        if frame_number % frame_stride == 0:
            png = encode_image(shot.image, ".png")
            with (output / f"{frame_number:06d}.png").open("xb") as file:
                file.write(png)
