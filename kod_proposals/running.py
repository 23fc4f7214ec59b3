"""The job of `kod run`: passes one input through the pipeline and writes an output directory."""

import hashlib
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field, replace
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import cv2

from kod_proposals.core.paths import MODELS_DIRECTORY, expand_user_path
from kod_proposals.core.shutdown import StopToken
from kod_proposals.core.stopwatch import Stopwatch
from kod_proposals.errors import InputError
from kod_proposals.inventory.inventory import Inventory
from kod_proposals.io.inputs import list_input_files, open_input
from kod_proposals.io.recording import InputOptions, StreamSource
from kod_proposals.io.video_writer import VideoWriter
from kod_proposals.parameters import Parameters
from kod_proposals.pipeline import Pipeline, StepResult
from kod_proposals.results.run_writer import check_output_directory, write_run_results
from kod_proposals.visualisation.overlay import draw_candidates, select_candidates_to_draw

FINGERPRINT_DIGIT_COUNT = 16

ProgressReporter = Callable[[Iterable[StepResult], int | None], Iterable[StepResult]]
"""Takes the steps and their count, if that is known, and yields the same steps."""


class JobResult(NamedTuple):
    """The summary of a job that has written its output directory."""

    candidate_count: int
    frame_count: int
    stage_durations_s: dict[str, float]  # Stages overlap when there are several threads.
    is_complete: bool = True  # False if the job was stopped.

    def format_summary(self) -> str:
        """Return one line for the user."""
        suffix = "" if self.is_complete else " up to the interruption"
        return f"{self.candidate_count} candidates{suffix}"


@dataclass(frozen=True)
class Job:
    """One input, the parameters to process it with, and the directory `output` for the results."""

    source: Path | StreamSource
    output: Path
    parameters: Parameters = field(default_factory=Parameters)
    input_options: InputOptions = field(default_factory=InputOptions)
    overlay_video_path: Path | None = None

    @property
    def source_name(self) -> str:
        """The input's name in the results and in a store."""
        return str(self.source.resolve() if isinstance(self.source, Path) else self.source)

    def to_single_threaded(self) -> "Job":
        """Return a copy with `tracker.threads` set to 1."""
        tracker_parameters = replace(self.parameters.tracker, threads=1)
        return replace(self, parameters=replace(self.parameters, tracker=tracker_parameters))

    def compute_fingerprint(self) -> str:
        """Hash the parameters, and the metadata of the input's files, the models and the files that parameters name."""
        parameters = self.to_single_threaded().parameters
        paths = [
            *list_input_files(self.source, self.input_options),
            *_list_possible_paths(parameters),
            *sorted(MODELS_DIRECTORY.iterdir()),
        ]
        file_metadata = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths if path.is_file()]
        description = ascii((file_metadata, parameters, self.input_options))
        return hashlib.sha256(description.encode()).hexdigest()[:FINGERPRINT_DIGIT_COUNT]

    def run(self, stop: StopToken | None = None, progress: ProgressReporter = lambda steps, _: steps) -> JobResult:
        """Process the input and write the results. After a request to `stop`, write the partial results.

        This sets OpenCV's thread count to 1 for the entire process, since the pipeline's own threads fill the cores.
        """
        cv2.setNumThreads(1)
        stop = stop or StopToken()
        input_options = self.input_options._replace(rectified=self.parameters.consolidator.rectified)
        recording = open_input(self.source, input_options)
        if self.overlay_video_path and str(self.overlay_video_path.resolve()) == self.source_name:
            raise InputError(f"--video {self.overlay_video_path} would overwrite the input")
        fingerprint = self.compute_fingerprint()
        with (
            Pipeline(self.parameters, self.source_name) as pipeline,
            VideoWriter(self.overlay_video_path) if self.overlay_video_path else nullcontext() as video_writer,
        ):
            inventory = pipeline.consolidator.inventory
            check_output_directory(self.output)
            inventory.mark_report_pending(self.output)
            shots = takewhile(lambda _: not stop.is_requested(), recording.shots)
            steps = progress(pipeline.run(shots), recording.frame_count)
            frame_count = self._consume_steps(steps, video_writer, pipeline.stopwatch)
            with pipeline.stopwatch.time_block("results"):
                is_complete = not stop.is_requested()
                candidate_count = self._write_results(inventory, fingerprint if is_complete else None)
                inventory.mark_report_written(is_complete)
        return JobResult(candidate_count, frame_count, dict(pipeline.stopwatch.durations_s), is_complete)

    def _consume_steps(
        self, steps: Iterable[StepResult], video_writer: VideoWriter | None, stopwatch: Stopwatch
    ) -> int:
        """Exhaust `steps`, write the first camera's overlays to `video_writer`, and return the frame count."""
        frame_count = 0
        first_camera = None
        for step in steps:
            frame_count += 1
            if first_camera is None:
                first_camera = step.frame.sensing.camera
            if video_writer and step.frame.sensing.camera == first_camera:
                with stopwatch.time_block("video"):
                    candidates = select_candidates_to_draw(step.visible, self.parameters.consolidator.query_score)
                    labels = [str(candidate_id) for candidate_id in candidates.ids]
                    video_writer.write(draw_candidates(step.frame.image, candidates, labels), step.frame.time_s)
        return frame_count

    def _write_results(self, inventory: Inventory, fingerprint: str | None) -> int:
        """Write the output directory and return the candidate count. Without `fingerprint`, a batch repeats the job."""
        provenance = {"input": self.source_name, "topic": self.input_options.topic, "job": fingerprint}
        return write_run_results(inventory, self.output, Path(self.source_name).name, None, **provenance)


def _list_possible_paths(parameters: Parameters) -> list[Path]:
    """Return each string parameter as a path. The store is omitted: every run changes it, so a batch queries it."""
    paths = []
    for section in asdict(parameters).values():
        for name, value in section.items():
            if isinstance(value, str) and name != "store":
                paths.append(expand_user_path(value))
    return paths
