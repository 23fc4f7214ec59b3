"""The records that the inventory returns and accepts."""

from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from kod_proposals.geometry import Location
from kod_proposals.observation.views import View

NOT_AN_OBJECT = "not an object"
MAX_VIEW_COUNT = 4  # Per candidate.


class _StringEnum(str, Enum):
    """Its members print and compare as their values. `enum.StrEnum` needs Python 3.11."""

    def __str__(self) -> str:
        return str(self.value)


class ChangeKind(_StringEnum):
    """How an object differs from an earlier run."""

    APPEARED = "appeared"
    MOVED = "moved"
    GONE = "gone"


class EventKind(_StringEnum):
    """What an event reports. Each `ChangeKind` has an event of the same value."""

    NEW = "new"
    BETTER_VIEW = "better_view"
    MERGED = "merged"
    RETIRED = "retired"
    APPEARED = "appeared"
    MOVED = "moved"
    GONE = "gone"


class Answer(NamedTuple):
    """What a recogniser or a person said of a candidate."""

    name: str  # Or NOT_AN_OBJECT.
    confidence: float


class CandidateRecord(NamedTuple):
    """A candidate as the store has it."""

    id: int
    score: float
    answer: Answer | None
    hidden: bool = False
    first_seen: float | None = None  # Unix times.
    last_seen: float | None = None
    location: Location | None = None
    gone: bool = False  # Its location has since been observed as free space.
    suggestion: Answer | None = None  # A recogniser's latest answer, if it contradicts a person's decision.


class Query(NamedTuple):
    """A candidate that waits for a name, with the view to ask about."""

    id: int
    score: float
    view: View


class AnswerRecord(NamedTuple):
    """An answer as it was given. It is None where the recogniser could not tell."""

    answer: Answer | None
    view: int  # The key of the view that it judged.
    time: float | None


class LocationResult(NamedTuple):
    """A match of `Inventory.where`."""

    listed: CandidateRecord
    goal: list[float] | None  # x, y, z and yaw of the robot when it saw the object best, in the location's frame.


class Change(NamedTuple):
    """One object's change. The positions are x, y and z in metres in the map, or None where it was absent."""

    change: ChangeKind
    id: int
    origin: list[float] | None
    destination: list[float] | None
    run: int
    before: View | None = None
    after: View | None = None


class AffectedView(NamedTuple):
    """Another candidate's view that shows the object to forget."""

    candidate_id: int
    view_key: int
    redacted_fraction: float  # Of that candidate's own mask.


class AffectedChange(NamedTuple):
    """Another candidate's change whose image shows the object to forget."""

    candidate_id: int
    run: int


class ForgetPreview(NamedTuple):
    """The images of other candidates, and of the scene, that forgetting `candidate_ids` would alter."""

    candidate_ids: list[int]
    redacted_views: list[AffectedView]
    redacted_changes: list[AffectedChange]
    erased_survey_count: int
    erased_thumbnail_count: int


class Trajectory(NamedTuple):
    """Where one camera went in one run."""

    run: int
    frame_id: str
    camera: str
    points: list[list[float]]


class RunRecord(NamedTuple):
    """One run of a store, with its frame count for each camera."""

    number: int
    started: float | None  # A Unix time.
    source: str
    frames: dict[str, int]  # By camera.


@dataclass(frozen=True)
class Event:
    """A notification about the candidate `id`, at a frame with a `stamp` in nanoseconds."""

    event: EventKind
    id: int
    frame: int
    stamp: int
    score: float
    crop: View | None = None  # For new and better_view.
    into: int | None = None  # For merged.
    camera: str = ""
    run: int | None = None  # Set if it is from an earlier run that could not report it.
    change: Change | None = None  # For appeared, moved and gone.
