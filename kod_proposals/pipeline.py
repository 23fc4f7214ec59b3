"""The four stages in one process: proposer, tracker, scorer and consolidator."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from kod_proposals.consolidator import Consolidator
from kod_proposals.core.stopwatch import Stopwatch
from kod_proposals.core.thread_pool import prefetch_items
from kod_proposals.inventory.records import Event
from kod_proposals.io.recording import Shot
from kod_proposals.networks.model import SimilarityThresholds, load_model_info
from kod_proposals.observation.observations import VisibleCandidates
from kod_proposals.parameters import Parameters
from kod_proposals.proposing.proposals import Proposals
from kod_proposals.proposing.proposer import Proposer
from kod_proposals.scoring.scorer import Scorer
from kod_proposals.sensing.frames import Frame, Framer
from kod_proposals.tracking.tracker import Tracker
from kod_proposals.tracking.tracks import Tracks

# Both threads work in bursts, so the proposer must be several key frames ahead for neither to wait.
MIN_PREFETCH_FRAME_COUNT = 2
MAX_PREFETCH_FRAME_COUNT = 48
PREFETCH_BUDGET_BYTES = 2**26


@dataclass
class StepResult:
    """The pipeline's output for one frame."""

    frame: Frame
    tracks: Tracks
    visible: VisibleCandidates
    events: list[Event]


class _CameraStages:
    """The stages of which each camera has its own instance."""

    def __init__(self, parameters: Parameters, thresholds: SimilarityThresholds) -> None:
        self.framer = Framer(parameters.tracker.key_interval)
        self.proposer = Proposer(parameters.proposer)
        self.tracker = Tracker(parameters.tracker, thresholds=thresholds)
        self.scorer = Scorer(parameters.scorer)

    def reset(self) -> None:
        for stage in (self.framer, self.proposer, self.tracker, self.scorer):
            stage.reset()


class _ProposedFrame(NamedTuple):
    stages: _CameraStages
    frame: Frame
    proposals: Proposals | None  # None unless it is a key frame.


class Pipeline:
    """Turns images into candidates and events. Use it as a context manager, which closes the store.

    Shots whose `sensing.camera` differ are from different cameras. The attributes `framer`, `proposer`, `tracker` and
    `scorer` are the first camera's stages. `source` names the input in the store.
    """

    def __init__(self, parameters: Parameters, source: str = "") -> None:
        model = load_model_info(parameters.proposer)
        self._create_stages = partial(_CameraStages, parameters, model.thresholds)
        self._first_stages = self._create_stages()
        self._stages_by_camera: dict[str, _CameraStages] = {}
        self.framer = self._first_stages.framer
        self.proposer = self._first_stages.proposer
        self.tracker = self._first_stages.tracker
        self.scorer = self._first_stages.scorer
        self.consolidator = Consolidator(parameters.consolidator, model, self.proposer.embed_boxes, source)
        self.stopwatch = Stopwatch()

    def __enter__(self) -> "Pipeline":
        return self

    def __exit__(self, *_: object) -> None:
        self.consolidator.close()

    def update(self, shot: Shot) -> StepResult:
        """Pass one image through all stages."""
        return self._track_and_consolidate(*self._propose_regions(shot))

    def run(self, shots: Iterable[Shot]) -> Iterator[StepResult]:
        """Yield the result of `update` for each shot, while another thread reads and proposes in advance.

        The last step also has the events of `Consolidator.finish`.
        """
        proposed_frames: Iterator[_ProposedFrame]
        proposed_frames = map(self._propose_regions, self.stopwatch.time_iteration("reading", shots))
        pending = next(proposed_frames, None)
        if pending is None:
            return
        prefetch_count = _compute_prefetch_count(pending.frame)
        proposed_frames = prefetch_items(proposed_frames, self.tracker.parameters.threads, prefetch_count)
        while pending is not None:
            step = self._track_and_consolidate(*pending)
            try:
                pending = next(proposed_frames, None)
                if pending is None:
                    step.events += self.consolidator.finish()
            finally:
                yield step  # Even if the next shot cannot be read.

    def reset(self) -> None:
        """Reset all stages of all cameras, and begin a new run."""
        for stages in self._stages_by_camera.values():
            stages.reset()
        self.consolidator.reset()

    def _get_stages(self, camera: str) -> _CameraStages:
        if camera not in self._stages_by_camera:
            self._stages_by_camera[camera] = self._create_stages() if self._stages_by_camera else self._first_stages
        return self._stages_by_camera[camera]

    def _propose_regions(self, shot: Shot) -> _ProposedFrame:
        stages = self._get_stages(shot.sensing.camera if shot.sensing else "")
        with self.stopwatch.time_block("proposer"):
            frame = stages.framer.update(*shot)
            proposals = stages.proposer.propose_in_sequence(frame.small, frame.time_s) if frame.is_key_frame else None
        return _ProposedFrame(stages, frame, proposals)

    def _track_and_consolidate(self, stages: _CameraStages, frame: Frame, proposals: Proposals | None) -> StepResult:
        with self.stopwatch.time_block("tracker"):
            if proposals is not None:
                stages.tracker.accept(frame.number, proposals)
            tracks = stages.tracker.update(frame)
        with self.stopwatch.time_block("scorer"):
            verdicts = stages.scorer.update(tracks, frame.time_s)
            stages.tracker.end_tracks(tracks.ids[verdicts.ended])
        with self.stopwatch.time_block("consolidator"):
            events = self.consolidator.update(frame, tracks, verdicts.scores, stages.tracker.camera_motion)
        return StepResult(frame, tracks, self.consolidator.visible, events)


def _compute_prefetch_count(frame: Frame) -> int:
    frame_count = PREFETCH_BUDGET_BYTES // frame.image.nbytes
    return min(max(frame_count, MIN_PREFETCH_FRAME_COUNT), MAX_PREFETCH_FRAME_COUNT)
