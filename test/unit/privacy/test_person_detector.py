"""The shipped person detector, on scikit-image's photographs."""

from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
from skimage import data

from kod_proposals.errors import InputError
from kod_proposals.privacy.detector import PersonDetector, is_monochrome

ASTRONAUT_IMAGE = data.astronaut()[..., ::-1]
FACE_MASK = np.zeros((512, 512), np.uint8)
FACE_MASK[75:170, 180:270] = 1
CUP_IMAGE = cv2.resize(data.coffee()[..., ::-1], (640, 480))


@pytest.fixture(scope="module")
def detector():
    return PersonDetector()


@pytest.mark.parametrize(
    "transform",
    [
        lambda image: image,
        lambda image: image[::-1],
        np.rot90,
        lambda image: image[60:190, 165:285],
        lambda image: image[:, 225:],
        lambda image: cv2.resize(image[40:210, 140:310], (48, 48), interpolation=cv2.INTER_AREA),
        lambda image: cv2.resize(image, (2000, 2000)),
    ],
    ids=["original", "flipped", "rotated", "face only", "half a face", "small crop", "large"],
)
def test_a_face_is_masked_after_a_geometric_transform(detector, transform):
    assert detector.mask(transform(ASTRONAUT_IMAGE))[transform(FACE_MASK) > 0].mean() > 0.97


@pytest.mark.parametrize(
    "image",
    [ASTRONAUT_IMAGE // 5, cv2.blur(ASTRONAUT_IMAGE, (15, 3)), ASTRONAUT_IMAGE[..., [1, 1, 1]]],
    ids=["dark", "blurred", "grey"],
)
def test_a_face_is_masked_in_a_degraded_image(detector, image):
    assert detector.mask(image)[FACE_MASK > 0].mean() > 0.97


@pytest.mark.parametrize("side_px", [160, 224, 320])
def test_a_small_face_is_masked_in_the_noisy_grey_image_of_a_night_camera(detector, side_px):
    red = cv2.resize(ASTRONAUT_IMAGE, (side_px, side_px), interpolation=cv2.INTER_AREA)[..., 2:]
    grey = 178 * np.sqrt(red / 255) + np.random.default_rng(0).normal(0, 8, red.shape)
    mask = detector.mask(np.repeat(grey.clip(0, 255).astype(np.uint8), 3, 2))
    assert mask[cv2.resize(FACE_MASK, (side_px, side_px)) > 0].mean() > 0.97


def test_a_grey_image_is_monochrome_with_a_tint_and_after_compression():
    tinted = cv2.add(ASTRONAUT_IMAGE[..., [2, 2, 2]] // 2, (12, 0, 20, 0))
    assert is_monochrome(cv2.imdecode(cv2.imencode(".jpg", tinted, [cv2.IMWRITE_JPEG_QUALITY, 60])[1], 1))


@pytest.mark.parametrize("image", [ASTRONAUT_IMAGE, ASTRONAUT_IMAGE // 5, CUP_IMAGE], ids=["bright", "dark", "cup"])
def test_a_colour_image_is_not_monochrome(image):
    assert not is_monochrome(image)


def test_a_small_photograph_is_masked_and_the_cup_beside_it_is_not(detector):
    image = CUP_IMAGE.copy()
    image[10:138, 500:628] = cv2.resize(ASTRONAUT_IMAGE, (128, 128), interpolation=cv2.INTER_AREA)
    mask = detector.mask(image)
    assert mask[10:138, 500:628][FACE_MASK[::4, ::4] > 0].all()
    assert not mask[:, :450].any()


@pytest.mark.parametrize("shape", [(1, 1), (3, 700), (700, 3), (17, 33), (480, 640)])
def test_a_uniform_image_gives_an_empty_mask_of_its_size(detector, shape):
    mask = detector.mask(np.full((*shape, 3), 90, np.uint8))
    assert mask.shape == shape
    assert mask.dtype == bool
    assert not mask.any()


@pytest.mark.parametrize("image", [CUP_IMAGE[:0], CUP_IMAGE[..., 0], CUP_IMAGE / 255, CUP_IMAGE[..., :2]])
def test_an_invalid_image_is_rejected(detector, image):
    with pytest.raises(InputError, match="cannot be checked"):
        detector.mask(image)


def test_a_corrupt_network_file_is_rejected(tmp_path):
    (tmp_path / "people.onnx").write_bytes(b"truncated")
    with pytest.raises(InputError, match="not an ONNX model"):
        PersonDetector(tmp_path / "people.onnx")


def test_concurrent_calls_give_the_same_masks_as_sequential_calls(detector):
    images = [ASTRONAUT_IMAGE, CUP_IMAGE, ASTRONAUT_IMAGE[:200]] * 2
    with ThreadPoolExecutor(3) as pool:
        assert all(map(np.array_equal, pool.map(detector.mask, images), map(detector.mask, images)))
