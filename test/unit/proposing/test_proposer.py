"""The learned and the saliency proposal methods, through `Proposer`."""

import subprocess
import sys

import cv2
import numpy as np
import pytest
from helpers.synthetic_images import draw_ellipses, make_background
from skimage.data import stereo_motorcycle

from kod_proposals.core.boxes import iou, warp_boxes
from kod_proposals.core.paths import MODELS_DIRECTORY
from kod_proposals.errors import InputError
from kod_proposals.parameters import ProposerParameters
from kod_proposals.presets import load_parameters
from kod_proposals.proposing.proposer import Proposer
from kod_proposals.training.svm.camera_simulation import apply_motion_blur

BOXES = np.array([[60.0, 80, 70, 50], [300, 200, 40, 90], [450, 330, 110, 100]])
SCENE = draw_ellipses(make_background(640, 480), BOXES)

ROLL_TRANSFORM = cv2.getRotationMatrix2D((320, 240), 20, 1)
# By name: a function of a 640x480 image, and the transform that it applies to the boxes.
PERTURBATIONS = {
    "dim": (lambda image: image // 4, np.eye(3)),
    "grey": (lambda image: cv2.cvtColor(cv2.cvtColor(image, cv2.COLOR_BGR2GRAY), cv2.COLOR_GRAY2BGR), np.eye(3)),
    "blurred": (lambda image: apply_motion_blur(image, np.array([7, 3])), np.eye(3)),
    "upside down": (lambda image: cv2.flip(image, -1), np.array([[-1.0, 0, 640], [0, -1, 480]])),
    "rolled": (lambda image: cv2.warpAffine(image, ROLL_TRANSFORM, (640, 480)), ROLL_TRANSFORM),
}


@pytest.fixture(scope="module", params=["learned", "saliency"])
def proposer(request):
    return Proposer(ProposerParameters(method=request.param, count=50))


@pytest.fixture(scope="module")
def default_proposer():
    return Proposer(ProposerParameters())


@pytest.fixture(scope="module")
def top_demo_boxes(default_proposer, demo_frames):
    return default_proposer.update(demo_frames[0].image).boxes[:10]


def test_finds_simple_objects_with_their_masks(proposer):
    proposals = proposer.update(SCENE)
    overlaps = iou(BOXES, proposals.boxes)
    assert (overlaps.max(1) > 0.7).all()
    assert (np.diff(proposals.scores) <= 0).all()
    for mask in proposals.masks[overlaps.argmax(1)]:
        assert mask[12, 12]
        assert 0.6 < mask.mean() < 0.95


def test_saliency_finds_simple_objects_with_summed_octaves():
    proposals = Proposer(ProposerParameters(method="saliency", split_octaves=False)).update(SCENE)
    assert (iou(BOXES, proposals.boxes).max(1) > 0.7).all()


def test_boxes_are_in_pixels_of_a_large_input(proposer):
    proposals = proposer.update(cv2.resize(SCENE, None, fx=3, fy=3))
    assert (iou(3 * BOXES, proposals.boxes).max(1) > 0.7).all()


@pytest.mark.parametrize("grey_level", [0, 20, 128, 255])
def test_textureless_image_gives_no_proposals(proposer, grey_level):
    image = grey_level + np.linspace(0, 25, 640)[:, None] + np.random.default_rng(0).normal(0, 2, (480, 640, 3))
    assert len(proposer.update(image.clip(0, 255).astype(np.uint8))) == 0


@pytest.mark.parametrize("size", [(16, 16), (17, 333), (2000, 31), (480, 854), (641, 479)])
def test_boxes_are_inside_an_image_of_any_size(proposer, demo_frames, size):
    boxes = proposer.update(cv2.resize(demo_frames[0].image, size)).boxes
    assert (boxes[:, :2] >= 0).all()
    assert (boxes[:, :2] + boxes[:, 2:] <= np.add(size, 1e-3)).all()


@pytest.mark.parametrize("name", PERTURBATIONS)
def test_top_proposals_are_repeatable_under_perturbation(default_proposer, top_demo_boxes, demo_frames, name):
    perturb_image, transform = PERTURBATIONS[name]
    proposals = default_proposer.update(perturb_image(demo_frames[0].image))
    best_overlaps = iou(warp_boxes(top_demo_boxes, transform), proposals.boxes).max(1)
    assert (best_overlaps >= 0.5).mean() >= 0.7


@pytest.mark.parametrize("preset", ["default", "thorough"])
def test_object_that_fills_the_image_outscores_its_part(preset):
    motorcycle_box = (95, 65, 595, 385)
    engine_box = (310, 230, 160, 140)
    image = np.ascontiguousarray(stereo_motorcycle()[0][..., ::-1])
    proposals = Proposer(load_parameters(preset).proposer).update(image)
    is_match = iou([motorcycle_box, engine_box], proposals.boxes) > 0.5
    motorcycle_score, engine_score = np.where(is_match, proposals.scores, 0).max(1)
    assert motorcycle_score > max(0.4, 2 * engine_score)


def test_rejects_an_array_that_is_not_a_bgr_image(proposer):
    with pytest.raises(InputError, match="8-bit BGR"):
        proposer.update(np.zeros((50, 50)))


def test_rejects_a_network_file_that_is_not_onnx():
    with pytest.raises(InputError, match="not an ONNX model"):
        Proposer(ProposerParameters(network=__file__))


@pytest.mark.parametrize(("file_name", "max_size_bytes"), [("proposer.onnx", 5e6), ("dino.onnx", 25e6)])
def test_network_file_is_small(file_name, max_size_bytes):
    assert (MODELS_DIRECTORY / file_name).stat().st_size <= max_size_bytes


def test_network_loads_lazily_without_pytorch_or_telemetry():
    code = """
import os, sys
os.environ.pop("ORT_DISABLE_TELEMETRY", None)
from kod_proposals.parameters import Parameters
from kod_proposals.pipeline import Pipeline
assert "onnxruntime" not in sys.modules
Pipeline(Parameters())
assert "torch" not in sys.modules
assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
"""
    subprocess.run([sys.executable, "-c", code], check=True)
