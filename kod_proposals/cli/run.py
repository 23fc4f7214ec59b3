"""`kod run`: processes one input, or a batch of them."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

import click

from kod_proposals.cli import options
from kod_proposals.cli.error_handling import exit_for_signal
from kod_proposals.core.paths import expand_user_path
from kod_proposals.core.shutdown import StopToken
from kod_proposals.errors import InputError, require_extra, to_printable_line

if TYPE_CHECKING:
    from kod_proposals.running import Job

ALL_WORKERS = -1  # In joblib's convention.


@click.command()
@click.argument("inputs", nargs=-1, required=True, metavar="INPUT...")
@options.output_directory
@options.preset
@options.overrides
@options.method
@options.database
@options.topics
@options.depth
@options.poses
@options.calibration
@click.option(
    "--fps", "frame_rate_hz", default=30.0, type=click.FloatRange(0.2, 500), help="An image directory's frame rate."
)
@click.option("--store", metavar="FILE", help="Store the objects in this file, and re-identify those already in it.")
@click.option(
    "--video", "video_path", type=options.PATH_TYPE, metavar="FILE", help="Also write the input with contours and ids."
)
@click.option("--timing", "should_print_timing", is_flag=True, help="Also print each stage's time per frame.")
@click.option("--dask", "dask_address", metavar="ADDRESS", help="Run on the Dask cluster with this scheduler.")
def run(
    inputs: tuple[str, ...],
    output: Path,
    preset: str,
    overrides: tuple[str, ...],
    method: str | None,
    database: str | None,
    topic: tuple[str, ...],
    depth: tuple[str, ...],
    poses: str | None,
    calibration: str | None,
    frame_rate_hz: float,
    store: str | None,
    video_path: Path | None,
    should_print_timing: bool,
    dask_address: str | None,
) -> None:
    """List the objects in a video file, an image directory, a bag, a webcam (/dev/video0) or a stream's URL.

    Several inputs run in parallel, each into its own subdirectory of DIR. Those that are already done are skipped.
    """
    from kod_proposals.io.recording import InputOptions, StreamSource
    from kod_proposals.presets import load_parameters
    from kod_proposals.running import Job

    all_overrides = options.add_option_overrides(overrides, method=method, database=database, store=store)
    parameters = load_parameters(preset, all_overrides)
    input_options = InputOptions(
        topic=topic[0] if len(topic) == 1 else topic or None,
        depth=depth,
        frame_rate_hz=frame_rate_hz,
        poses=poses,
        calibration=calibration,
    )
    sources = [StreamSource(text) if StreamSource.is_address(text) else expand_user_path(text) for text in inputs]
    if len(sources) == 1 and not dask_address:
        stop = StopToken()
        with stop.handle_signals():
            _run_single_job(Job(sources[0], output, parameters, input_options, video_path), should_print_timing, stop)
    else:
        input_paths = [source for source in sources if isinstance(source, Path)]
        if video_path or should_print_timing or input_paths != sources:
            raise InputError("--video, --timing, a webcam and a stream require a single input and no --dask")
        stop = StopToken(output)
        with stop.handle_signals():
            from kod_proposals.batch import plan_jobs

            _run_batch(plan_jobs(input_paths, output, parameters, input_options), dask_address, stop)
    if stop.signal_number:
        exit_for_signal(stop.signal_number)


def _run_single_job(job: "Job", should_print_timing: bool, stop: StopToken) -> None:
    from tqdm import tqdm

    result = job.run(stop, lambda steps, frame_count: tqdm(steps, total=frame_count, unit="frame", disable=None))
    if should_print_timing:
        for stage, duration_s in result.stage_durations_s.items():
            click.echo(f"{stage:13}{1000 * duration_s / max(result.frame_count, 1):7.2f} ms a frame")
    click.echo(to_printable_line(f"{result.format_summary()}: {job.output / 'report.html'}"))


def _run_batch(jobs: list["Job"], dask_address: str | None, stop: StopToken) -> None:
    from kod_proposals.batch import run_jobs

    parameters = jobs[0].parameters
    if parameters.consolidator.store:
        worker_count = 1
    elif dask_address:
        worker_count = ALL_WORKERS
    else:
        worker_count = min(parameters.tracker.threads, len(jobs))

    failure_count = 0
    with _use_dask_backend(dask_address) if dask_address else nullcontext():
        for job, has_result, message in run_jobs(jobs, worker_count, stop):
            line = f"{job.source}: {message}"
            if has_result:
                line += f": {job.output / 'report.html'}"
            else:
                failure_count += 1
            click.echo(to_printable_line(line))
    if failure_count and not stop.signal_number:
        raise InputError(f"{failure_count} of {len(jobs)} inputs failed")


@contextmanager
def _use_dask_backend(scheduler_address: str) -> Iterator[None]:
    import joblib

    with require_extra("dask", "--dask"):
        from distributed import Client

    with Client(scheduler_address), joblib.parallel_config("dask"):
        yield
