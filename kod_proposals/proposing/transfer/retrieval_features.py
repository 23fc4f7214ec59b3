"""The global features by which similar images are retrieved. Each is a unit vector, from a square thumbnail."""

from collections.abc import Callable
from functools import cache

import cv2
import numpy as np

from kod_proposals.core.array_types import BgrImage, FloatArray
from kod_proposals.core.paths import MODELS_DIRECTORY
from kod_proposals.networks.model import load_model_info
from kod_proposals.networks.runtime import open_network
from kod_proposals.parameters import ProposerParameters
from kod_proposals.proposing.learned.method import run_network
from kod_proposals.proposing.transfer.descriptors import compute_hog

THUMBNAIL_SIDE_PX = 160
DEEP_GRID_SIZE = 5

GIST_SIDE_PX = 96
GIST_GRID_SIZE = 4
GIST_WHITENING_SIGMA_PX = 5
GIST_CONTRAST_OFFSET = 0.2
GABOR_SCALE_COUNT = 4
GABOR_ORIENTATION_COUNT = 8
GABOR_MAX_CYCLES_PER_PX = 0.3
GABOR_FREQUENCY_RATIO = 1.85  # Between adjacent scales.
GABOR_RADIAL_FALLOFF = 3.5


def make_thumbnail(image: BgrImage) -> BgrImage:
    """Resize `image` to a square of THUMBNAIL_SIDE_PX, whatever its aspect ratio."""
    return cv2.resize(image, (THUMBNAIL_SIDE_PX, THUMBNAIL_SIDE_PX), interpolation=cv2.INTER_AREA)


def compute_network_output(thumbnail: BgrImage, output_name: str) -> FloatArray:
    """Run the built-in proposal network on `thumbnail`, and return one of its (rows, columns, channels) outputs."""
    network = open_network(MODELS_DIRECTORY / "proposer.onnx")
    (output,) = run_network(network, [output_name], cv2.cvtColor(thumbnail, cv2.COLOR_BGR2BGRA))
    return output


def _pool_on_grid(maps: FloatArray, grid_size: int) -> FloatArray:
    """Average square (S, S, channels) maps over a `grid_size` x `grid_size` grid."""
    cell_side = len(maps) // grid_size
    return maps.reshape(grid_size, cell_side, grid_size, cell_side, -1).mean((1, 3))


def _compute_deep_feature(thumbnail: BgrImage) -> FloatArray:
    return _pool_on_grid(compute_network_output(thumbnail, "backbone"), DEEP_GRID_SIZE)


@cache
def _get_gabor_bank() -> FloatArray:
    """Return (scales x orientations, GIST_SIDE_PX, GIST_SIDE_PX): the filters in the frequency domain."""
    frequencies = np.fft.fftfreq(GIST_SIDE_PX)
    frequency_x, frequency_y = np.meshgrid(frequencies, frequencies)
    radius = np.hypot(frequency_x, frequency_y)
    angle = np.arctan2(frequency_y, frequency_x)
    centre_frequencies = GABOR_MAX_CYCLES_PER_PX / GABOR_FREQUENCY_RATIO ** np.arange(GABOR_SCALE_COUNT)
    orientations = np.pi * np.arange(GABOR_ORIENTATION_COUNT) / GABOR_ORIENTATION_COUNT
    radial_offsets = radius / centre_frequencies[:, None, None, None] - 1
    angular_offsets = (angle - orientations[:, None, None] + np.pi) % (2 * np.pi) - np.pi
    bank = np.exp(-GABOR_RADIAL_FALLOFF * radial_offsets**2 - 2 * np.pi * angular_offsets**2)
    return bank.reshape(-1, GIST_SIDE_PX, GIST_SIDE_PX).astype(np.float32)


def _compute_gist_feature(thumbnail: BgrImage) -> FloatArray:
    """Return Oliva and Torralba's GIST: pooled Gabor energies, after local contrast normalisation."""
    grey = cv2.cvtColor(thumbnail, cv2.COLOR_BGR2GRAY)
    grey = cv2.resize(grey, (GIST_SIDE_PX, GIST_SIDE_PX), interpolation=cv2.INTER_AREA)
    whitened = np.log1p(grey, dtype=np.float32)
    whitened -= cv2.GaussianBlur(whitened, (0, 0), GIST_WHITENING_SIGMA_PX)
    whitened /= GIST_CONTRAST_OFFSET + np.sqrt(cv2.GaussianBlur(whitened**2, (0, 0), GIST_WHITENING_SIGMA_PX))
    spectrum = cv2.dft(whitened, flags=cv2.DFT_COMPLEX_OUTPUT)
    responses = [cv2.idft(spectrum * gabor[..., None]).view(np.complex64) for gabor in _get_gabor_bank()]
    return np.sqrt(_pool_on_grid(np.abs(np.dstack(responses)), GIST_GRID_SIZE))


def _compute_hog_feature(thumbnail: BgrImage) -> FloatArray:
    return compute_hog(cv2.cvtColor(thumbnail, cv2.COLOR_BGR2GRAY))


FEATURE_EXTRACTORS: dict[str, Callable[[BgrImage], FloatArray]] = {
    "deep": _compute_deep_feature,
    "gist": _compute_gist_feature,
    "hog": _compute_hog_feature,
}


def get_feature_model_name(feature_name: str) -> str:
    """Return the name of the network behind a feature, or "". Features from different networks are not comparable."""
    return load_model_info(ProposerParameters()).name if feature_name == "deep" else ""


def compute_retrieval_feature(thumbnail: BgrImage, feature_name: str) -> FloatArray:
    """Return one of FEATURE_EXTRACTORS for `thumbnail`, as a flat float32 unit vector."""
    feature = FEATURE_EXTRACTORS[feature_name](thumbnail)
    return (feature / (np.linalg.norm(feature) + 1e-9)).astype(np.float32).ravel()
