"""A proposer's model as the later stages know it: the name of its embeddings, and their similarity thresholds."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

from kod_proposals.core.paths import MODELS_DIRECTORY, expand_user_path
from kod_proposals.errors import InputError
from kod_proposals.networks.runtime import get_metadata, open_network
from kod_proposals.parameters import ProposerParameters

SHIPPED_NETWORK_PATH = MODELS_DIRECTORY / "proposer.onnx"


@dataclass(frozen=True)
class SimilarityThresholds:
    """Stored as JSON under `calibration` in a network's ONNX metadata; missing keys have these defaults.

    A similarity is the dot product of two unit vectors. The defaults were chosen on the six rooms.
    """

    same_track: float = 0.7  # The minimum similarity of embeddings at which a proposal can match a track.
    unrelated: float = 0.65  # The similarity of two unrelated regions' appearances.
    look_alike: float = 0.75  # The similarity of appearances from which two regions may be one object.
    same_object: float = 0.88  # The same from which they may be one object that has been moved.
    twins: float = 0.94  # The same from which two regions of one frame cannot be told apart.
    ranker: str = "candidates"  # The SVM that scores its candidates: a shipped one's name, or a file.


@dataclass(frozen=True)
class ModelInfo:
    """The identity of a proposer's embeddings, and their thresholds."""

    name: str = "colours"  # Embeddings can be compared only if their models' names are equal.
    thresholds: SimilarityThresholds = SimilarityThresholds()


def get_network_path(parameters: ProposerParameters) -> Path:
    """Return the file that `parameters.network` names."""
    return expand_user_path(parameters.network) if parameters.network else SHIPPED_NETWORK_PATH


def load_model_info(parameters: ProposerParameters) -> ModelInfo:
    """Read the network's metadata. The papers' methods have no embeddings, and compare regions by colour alone."""
    if parameters.method != "learned":
        return ModelInfo()
    path = get_network_path(parameters)
    metadata = get_metadata(open_network(path))
    # Networks that differ only in their decoder have the same embeddings, and say so.
    name = metadata.get("embeddings") or hashlib.sha256(path.read_bytes()).hexdigest()[:16]
    return ModelInfo(name, parse_thresholds(metadata.get("calibration", "{}"), path))


def parse_thresholds(text: str, source: object) -> SimilarityThresholds:
    """Parse the JSON of `calibration`. `source` names its origin in an error."""
    try:
        return SimilarityThresholds(**json.loads(text))
    except (ValueError, TypeError) as error:
        raise InputError(f"{source} has a calibration that this version cannot read: {error}") from error
