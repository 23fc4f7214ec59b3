"""The fourth stage: an observer for each camera, and the inventory that receives their observations."""

import math

from kod_proposals.core.array_types import FloatArray, Ids, Matrix3, Scores
from kod_proposals.core.paths import expand_user_path
from kod_proposals.geometry import Sensing
from kod_proposals.inventory.inventory import Inventory
from kod_proposals.inventory.records import Answer, CandidateRecord, Event
from kod_proposals.inventory.reembedding import EmbedFunction
from kod_proposals.networks.model import ModelInfo
from kod_proposals.observation.observations import VisibleCandidates
from kod_proposals.observation.observer import Observer
from kod_proposals.observation.views import View
from kod_proposals.parameters import ConsolidatorParameters
from kod_proposals.sensing.frames import Frame, FrameTime
from kod_proposals.tracking.tracks import Tracks


class Consolidator:
    """Merges scored tracks into candidates, one for each object, and announces them with events.

    `model` describes the proposer's network. With `embed`, a store that another network made is re-embedded for this
    one. `source` names the input in the store.

    Attributes:
        inventory: The candidates of this run and, with a store, of earlier runs.
        visible: The listed candidates in the latest frame.
    """

    def __init__(
        self,
        parameters: ConsolidatorParameters,
        model: ModelInfo | None = None,
        embed: EmbedFunction | None = None,
        source: str = "",
    ) -> None:
        store_path = expand_user_path(parameters.store) if parameters.store else None
        self.inventory = Inventory(store_path, allow_people=parameters.allow_people, busy_timeout_s=math.inf)
        self._source = source
        try:
            self._begin_run(parameters, model, embed)
        except BaseException:
            self.inventory.close()
            raise

    @property
    def parameters(self) -> ConsolidatorParameters:
        """The current parameters. An assignment takes effect from the next frame."""
        return self._session.parameters

    @parameters.setter
    def parameters(self, parameters: ConsolidatorParameters) -> None:
        self._session.parameters = parameters

    @property
    def revision_count(self) -> int:
        """A counter that increases with each answer or correction, from this process or another."""
        return self._session.revision_count

    def update(
        self, frame: FrameTime, tracks: Tracks, scores: Scores, camera_motion: Matrix3, camera: str | None = None
    ) -> list[Event]:
        """Process one tracked frame, and return the new events. Call this for every frame.

        A key frame must be a `Frame`, with its image; for the others a `FrameTime` suffices. `camera_motion` maps the
        previous frame's pixels to this one's. `camera` defaults to `frame.sensing.camera`.
        """
        if camera is None:
            camera = frame.sensing.camera if isinstance(frame, Frame) else ""
        if camera not in self._observers:
            self._observers[camera] = Observer(camera)
        observer = self._observers[camera]
        session = self._session
        parameters = self.parameters

        tracks, scores = observer.filter_tracks(frame, tracks, scores, camera_motion, parameters)
        strengths = session.ranking.compute_strengths(tracks, scores)
        with session.open_step(frame, camera):
            self._propagate_id_changes()
            observer.assign_candidate_ids(tracks, session.allocate_ids)
            self._propagate_id_changes()
            if isinstance(frame, Frame) and frame.is_key_frame:
                session.add_observation(observer.make_observation(frame, tracks, scores, strengths, parameters))
                self._propagate_id_changes()
            visible_candidates = observer.pool_tracks(
                tracks, scores, strengths, session.get_mean_strengths, parameters.pool_tracks
            )
            self.visible = session.record_boxes(visible_candidates)
        return session.pop_events()

    def finish(self) -> list[Event]:
        """Announce the candidates that are still pending, and return the new events."""
        with self._session.open_step():
            self._session.finish()
        return self._session.pop_events()

    def run_maintenance(self) -> list[Event]:
        """Apply corrections, drop the boxes that are older than `history`, and return the new events.

        A host that runs indefinitely calls this about once a second.
        """
        with self._session.open_step():
            self._session.trim_history()
        return self._session.pop_events()

    def ranking(self, all_runs: bool = False) -> list[CandidateRecord]:
        """Return the listed candidates of this run, or of `all_runs`, in descending order of score."""
        return self.inventory.ranking(all_runs)

    def fetch(self, candidate: int) -> tuple[CandidateRecord, View]:
        """Return the record and the best view of the candidate with this id."""
        return self.inventory.fetch(candidate)

    def answer(self, candidate: int, answer: Answer) -> int:
        """Record a recogniser's `answer` for the candidate with this id, as `Inventory.answer` does."""
        return self.inventory.answer(candidate, Answer(*answer))

    def apply_late_sensor_data(self, frame_number: int, image_shape: tuple[int, ...], sensing: Sensing) -> None:
        """Apply a depth image or a pose that arrived after its key frame was processed."""
        with self._session.open_step():
            self._session.apply_late_sensor_data(frame_number, image_shape, sensing)

    def compute_candidate_features(self) -> tuple[Ids, FloatArray]:
        """Return the ids (N,) of this run's cached candidates and the ranker's features (N, F), for training."""
        return self._session.compute_candidate_features()

    def set_model(self, model: ModelInfo, embed: EmbedFunction | None) -> None:
        """Set the proposer's model after construction. This begins a new run, as `reset` does."""
        self._begin_run(self.parameters, model, embed)

    def reset(self) -> None:
        """Begin a new run. Ids are not reused, and a store on disk keeps its objects."""
        self._begin_run(self.parameters, self._model, self._embed)

    def close(self) -> None:
        """Close the inventory and its store."""
        self.inventory.close()

    def _begin_run(
        self, parameters: ConsolidatorParameters, model: ModelInfo | None, embed: EmbedFunction | None
    ) -> None:
        self._session = self.inventory.begin_run(parameters, model, embed, self._source)
        self._model = model
        self._embed = embed
        self._observers: dict[str, Observer] = {}
        self.visible = VisibleCandidates.make_empty()

    def _propagate_id_changes(self) -> None:
        id_changes = self._session.pop_id_changes()
        if id_changes:
            for observer in self._observers.values():
                observer.apply_id_changes(id_changes)
