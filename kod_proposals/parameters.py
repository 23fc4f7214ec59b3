"""Every parameter, declared once. ROS declarations, `--set`, validation and the reference page derive from here.

A field's metadata holds its `help` text and, where they apply, its `range`, its `choices`, and whether it is `fixed`,
which means that it cannot change while a node runs.
"""

from dataclasses import Field, dataclass, field, fields
from typing import Any

from kod_proposals.errors import InputError


def _declare_number(default: float, minimum: float, maximum: float, help_text: str, is_fixed: bool = False) -> Any:
    return field(default=default, metadata={"help": help_text, "range": (minimum, maximum), "fixed": is_fixed})


def _declare_choice(default: str, choices: tuple[str, ...], help_text: str) -> Any:
    return field(default=default, metadata={"help": help_text, "choices": choices})


def _declare_value(default: bool | str, help_text: str, is_fixed: bool = False) -> Any:
    return field(default=default, metadata={"help": help_text, "fixed": is_fixed})


def describe_allowed_values(declaration: "Field[Any]") -> str:
    """Describe a parameter's valid values, for error messages and the reference page."""
    if "choices" in declaration.metadata:
        return " or ".join(declaration.metadata["choices"])
    if "range" in declaration.metadata:
        minimum, maximum = declaration.metadata["range"]
        type_name = "an integer" if declaration.type is int else "a number"
        return f"{type_name} from {minimum} to {maximum}"
    return "true or false" if declaration.type is bool else "text"


def _is_allowed_value(declaration: "Field[Any]", value: Any) -> bool:
    if type(value) is not declaration.type:
        return False
    if "choices" in declaration.metadata:
        return value in declaration.metadata["choices"]
    if "range" in declaration.metadata:
        minimum, maximum = declaration.metadata["range"]
        return minimum <= value <= maximum
    return True


@dataclass(frozen=True)
class ParameterSection:
    """Base of one stage's parameters. Construction raises InputError for a value of the wrong type or out of range."""

    def __post_init__(self) -> None:
        for declaration in fields(self):
            value = getattr(self, declaration.name)
            if declaration.type is float and type(value) is int:
                value = float(value)
                object.__setattr__(self, declaration.name, value)
            if not _is_allowed_value(declaration, value):
                stage = type(self).__name__.removesuffix("Parameters").lower()
                allowed_values = describe_allowed_values(declaration)
                raise InputError(f"{stage}.{declaration.name} must be {allowed_values}, not {value!r}")


@dataclass(frozen=True)
class ProposerParameters(ParameterSection):
    """The parameters of stage 1. A prefix such as `Learned:` names the method that a parameter applies to."""

    method: str = _declare_choice("learned", ("learned", "saliency", "transfer"), "The proposal method.")
    count: int = _declare_number(100, 1, 5000, "The maximum number of proposals per image.")
    network: str = _declare_value("", "Learned: an ONNX file from `kod train network`; empty for the shipped network.")
    token_side: int = _declare_number(
        32, 16, 40, "Learned: the side of a DINOv2 token, in pixels. Smaller is finer and slower."
    )
    context_interval: float = _declare_number(
        1.0, 0, 1000, "Learned: the minimum mean interval between DINOv2 passes, in seconds; 0 for every new view."
    )
    alone: bool = _declare_value(
        False, "Node only: propose on the camera's images instead of the tracker's key frames.", is_fixed=True
    )
    split_octaves: bool = _declare_value(True, "Saliency: grow regions in each octave's map instead of their sum.")
    centre_sigma: float = _declare_number(
        1.0, 0.3, 20, "Saliency: the sigma of the centre Gaussian, in an octave's pixels."
    )
    surround_sigma: float = _declare_number(
        2.5, 0.5, 40, "Saliency: the sigma of the surround Gaussian, in an octave's pixels."
    )
    superpixel_scale: float = _declare_number(
        120.0, 1, 5000, "Saliency: the segmentation scale. Larger values give larger superpixels."
    )
    database: str = _declare_value("", "Transfer: a database from `kod index`.")
    neighbours: int = _declare_number(
        400, 1, 5000, "Transfer: the number of nearest images whose boxes are transferred."
    )
    warped: int = _declare_number(
        5, 0, 5000, "Transfer: the number of nearest images that are aligned with the query by optical flow."
    )
    flow: str = _declare_choice(
        "dis", ("dis", "sift"), "Transfer: the alignment method, OpenCV's DIS flow or SIFT flow."
    )
    selection: str = _declare_choice(
        "cover",
        ("cover", "suppress"),
        "Transfer: select the boxes that best cover all transferred ones, or use the paper's suppression.",
    )
    guided: bool = _declare_value(
        True, "Transfer: weight each box by its agreement with the network's output for the query."
    )


@dataclass(frozen=True)
class TrackerParameters(ParameterSection):
    """The parameters of stage 2."""

    key_interval: float = _declare_number(
        0.2, 0, 10, "The interval between key frames, which get proposals, in seconds; 0 for every frame."
    )
    max_tracks: int = _declare_number(100, 1, 5000, "The maximum number of simultaneous tracks.")
    birth_score: float = _declare_number(0.14, 0, 1, "The minimum score with which a proposal starts a track.")
    area_penalty: float = _declare_number(
        0.1, 0, 10, "Subtracted from a proposal's score, times the fraction of the frame that it covers."
    )
    birth_margin: float = _declare_number(
        0.0, 0, 20, "The margin by which a new region is larger than its proposal, in pixels."
    )
    match_overlap: float = _declare_number(0.55, 0, 1, "The minimum overlap for a proposal to match a track.")
    merge_overlap: float = _declare_number(0.7, 0, 1, "The overlap above which two regions are duplicates.")
    correction: float = _declare_number(
        0.5, 0, 1, "The gain with which a track moves towards its matched proposal; 0 for no correction."
    )
    stiffness: float = _declare_number(15.0, 0, 1000, "The weight of the predicted motion in registration.")
    segmentation_steps: int = _declare_number(2, 0, 50, "The number of level-set steps per key frame.")
    shape_weight: float = _declare_number(
        0.8, 0, 5, "The weight of the proposals' masks in a contour, relative to colour."
    )
    depth_weight: float = _declare_number(0.6, 0, 5, "The weight of depth in a contour, relative to colour.")
    colour_rate: float = _declare_number(
        0.008, 0, 0.5, "The fraction of a region's colour model that is replaced per 1/30 s."
    )
    birth_steps: int = _declare_number(0, 0, 200, "The number of level-set steps for a new region.")
    min_confidence: float = _declare_number(
        0.0, 0, 1, "A track ends if its forward or backward confidence is below this."
    )
    min_convexity: float = _declare_number(0.0, 0, 1, "A track ends if its convexity is below this.")
    min_backward_overlap: float = _declare_number(
        0.0, 0, 1, "A track ends if, tracked backward, it overlaps its previous region by less than this."
    )
    max_speed: float = _declare_number(
        3.0, 0, 1000, "A track ends above this speed relative to the scene, in frame widths per second."
    )
    max_area: float = _declare_number(0.9, 0, 1, "A track ends if it covers more than this fraction of the frame.")
    threads: int = _declare_number(2, 1, 256, "The maximum number of compute threads. `kod` applies it to all stages.")
    ignore_mask: str = _declare_value(
        "", "An image file that is white where nothing is tracked, such as on the robot itself."
    )


@dataclass(frozen=True)
class ScorerParameters(ParameterSection):
    """The parameters of stage 3."""

    model: str = _declare_value("learned", "`learned` or `paper` for a shipped SVM, or a file from `kod train svm`.")
    patience: float = _declare_number(
        0.7, 0, 1000, "A track ends after this many seconds of negative scores without a matched proposal."
    )


@dataclass(frozen=True)
class ConsolidatorParameters(ParameterSection):
    """The parameters of stage 4."""

    ranking: str = _declare_choice(
        "novelty",
        ("novelty", "svm"),
        "Rank by the probability of being a new object, or by the sum of the SVM's scores.",
    )
    ranker: str = _declare_value(
        "", "Novelty: a file from `kod train ranker`; empty for the network's default ranker.", is_fixed=True
    )
    view: str = _declare_choice(
        "usable",
        ("usable", "svm"),
        "Prefer an untruncated, sharp, large and unoccluded view, or the highest SVM score.",
    )
    max_gap: float = _declare_number(
        3.0, 0, 60, "The maximum gap, in seconds, over which motion and appearance link two tracks."
    )
    copy_overlap: float = _declare_number(
        0.38, 0, 1, "Tracks whose IoU stays above this are merged into one candidate."
    )
    places: int = _declare_number(
        2000,
        0,
        20000,
        "The capacity of place recognition, in views; 0 disables it, unless there is a store.",
        is_fixed=True,
    )
    screens: bool = _declare_value(True, "List a playing screen as one object, and omit the objects that it displays.")
    pool_tracks: bool = _declare_value(
        True, "Average the boxes of a candidate's tracks, and omit a box whose score has decayed."
    )
    max_candidates: int = _declare_number(2000, 10, 10000, "The maximum number of candidates in memory.", is_fixed=True)
    list_score: float = _declare_number(0.01, 0, 1, "The minimum score of a listed candidate.")
    query_score: float = _declare_number(0.13, 0, 1, "The minimum score for a `new` event.")
    query_delay: float = _declare_number(
        1.5, 0, 600, "The delay of a high-scoring candidate's `new` event, in seconds, for a better view or a merge."
    )
    better_view: float = _declare_number(
        4.0, 1, 100, "The factor by which view quality must improve for a `better_view` event."
    )
    queries_per_minute: int = _declare_number(
        0, 0, 100000, "The maximum number of `new` and `better_view` events in any minute; 0 for no limit."
    )
    store: str = _declare_value("", "A file that stores the objects between runs; empty for none.", is_fixed=True)
    allow_people: bool = _declare_value(False, "List people too, and do not redact them in crops.", is_fixed=True)
    crop_margin: float = _declare_number(0.1, 0, 2, "A crop's margin on each side, as a fraction of its box.")
    rectified: bool = _declare_value(
        False, "The images are rectified, so the distortion in `camera_info` does not apply."
    )
    history: float = _declare_number(
        3600.0, 1, 1e9, "Node only: how long per-frame boxes are retained for export, in seconds."
    )
    export_folder: str = _declare_value(
        "~/kod-exports", "Node only: the directory under which the `export` service may write.", is_fixed=True
    )
    cameras: str = _declare_value(
        "", "Node only: the comma-separated sub-namespaces of several cameras.", is_fixed=True
    )


@dataclass(frozen=True)
class RecogniserParameters(ParameterSection):
    """The parameters of `kod recognise` and the recogniser node. The recogniser is not a stage of the pipeline."""

    method: str = _declare_choice(
        "http", ("http", "openai", "local"), "A plain HTTP service, an OpenAI-compatible endpoint or a local model."
    )
    url: str = _declare_value("", "The URL of the service or the endpoint. Without one, nothing is sent.")
    model: str = _declare_value("", "The endpoint's model name; for `local`, a name on the model hub or a directory.")
    vocabulary: str = _declare_value(
        "", "Local: a file of the names to choose from; empty for the shipped household names."
    )
    key_variable: str = _declare_value("OPENAI_API_KEY", "The environment variable that holds the endpoint's API key.")
    min_confidence: float = _declare_number(
        0.5, 0, 1, "An answer below this confidence sets no name, so a better view opens another query."
    )
    timeout: float = _declare_number(120.0, 0.01, 3000, "The timeout for one answer, in seconds.")
    pause: float = _declare_number(
        1.0, 0.001, 60, "The delay before the first retry, in seconds. It doubles, up to 30 times this value."
    )
    patience: float = _declare_number(
        600.0, 0, 1e9, "`kod recognise` exits after this many seconds of continuous failure."
    )
    twins: bool = _declare_value(True, "Give an object the name of a named one that looks identical, without a query.")


@dataclass(frozen=True)
class Parameters:
    """The parameters of the four stages. `presets.load_parameters` builds them from a preset and overrides."""

    proposer: ProposerParameters = field(default_factory=ProposerParameters)
    tracker: TrackerParameters = field(default_factory=TrackerParameters)
    scorer: ScorerParameters = field(default_factory=ScorerParameters)
    consolidator: ConsolidatorParameters = field(default_factory=ConsolidatorParameters)


def get_declarations() -> "dict[str, Field[Any]]":
    """Return the field of each parameter of the four stages by its full name, such as `tracker.max_tracks`."""
    declarations = {}
    for stage, section in vars(Parameters()).items():
        for declaration in fields(section):
            declarations[f"{stage}.{declaration.name}"] = declaration
    return declarations
