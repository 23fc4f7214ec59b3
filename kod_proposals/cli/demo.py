"""`kod demo`: renders the built-in scene."""

from pathlib import Path

import click

from kod_proposals.cli import options
from kod_proposals.errors import require_extra


@click.command()
@click.argument("output_path", type=options.PATH_TYPE, metavar="FILE.mp4|DIR")
@click.option("--seconds", "duration_s", default=8.0, type=click.FloatRange(0.1, 600), help="The video's duration.")
@click.option(
    "--day", type=click.IntRange(1, 2), help="Render a visit with poses. On day 2, some objects have changed."
)
def demo(output_path: Path, duration_s: float, day: int | None) -> None:
    """Render a sample video: a camera that moves through a workshop.

    A name without a suffix gives a bag, with calibration and depth.
    """
    with require_extra("demo", "the demo scene"):
        from kod_proposals.demo.scene import render_demo_frames
        from kod_proposals.demo.visits import render_visit_frames

    shots = render_visit_frames(day, duration_s) if day else render_demo_frames(duration_s)
    if output_path.suffix:
        from kod_proposals.io.video_writer import VideoWriter

        with VideoWriter(output_path, "demo") as writer:
            for shot in shots:
                writer.write(shot.image, shot.stamp / 1e9)
    else:
        from kod_proposals.io.bag.writer import write_bag

        write_bag(output_path, shots)
