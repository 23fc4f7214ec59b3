"""`kod train site`: the choice of frames, the labels from a store, and the fine-tuning."""

from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kod_proposals.cli.train import train
from kod_proposals.core.boxes import iou, to_boxes
from kod_proposals.inventory.inventory import Inventory
from kod_proposals.inventory.records import Answer
from kod_proposals.parameters import ProposerParameters
from kod_proposals.pipeline import Pipeline
from kod_proposals.presets import load_parameters
from kod_proposals.proposing.proposer import Proposer
from kod_proposals.training.examples import Example
from kod_proposals.training.proposer.site_adaptation import StoreLabels, select_sharp_frames
from kod_proposals.training.pseudo_labels.owl_vit import Detections, OwlVit, ScoredBoxes
from kod_proposals.training.pseudo_labels.sam import Sam

NOISE = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)


@given(st.integers(1, 300), st.integers(1, 20))
def test_frames_are_sharp_and_spread_over_a_recording_of_any_length(length, max_count):
    def generate_frames():
        for number in range(length):
            image = cv2.GaussianBlur(NOISE, (0, 0), 2) if number % 2 else NOISE.copy()
            image[1, 1, :2] = divmod(number, 256)
            yield image

    numbers = np.array(
        [256 * int(image[1, 1, 0]) + int(image[1, 1, 1]) for image in select_sharp_frames(generate_frames(), max_count)]
    )
    assert len(numbers) == min(length, max_count)
    assert np.diff([-1, *numbers, length]).max() <= 1 + 4 * length / max_count
    assert length < 2 * max_count or not (numbers % 2).any()


@pytest.fixture(scope="module")
def labelled_store(tmp_path_factory, demo_frames):
    """A store, and the views of an object that is named there and of one that is hidden."""
    path = tmp_path_factory.mktemp("site") / "site.db"
    with Pipeline(load_parameters("default", [f"store={path}"])) as pipeline:
        list(pipeline.run(demo_frames))
    with closing(Inventory(path)) as inventory:
        medium_entries = [entry for entry in inventory.catalogue() if 50 < min(entry[1].box[2:]) < 150]
        (named, first), (hidden, second), (_, third) = medium_entries[:3]
        inventory.answer(named.id, Answer("lamp", 1.0))
        inventory.hide([hidden.id])
    return path, first, second, third


def test_a_name_makes_a_box_trusted_and_hiding_makes_it_background(labelled_store, demo_frames):
    store, *views = labelled_store
    proposer = Proposer(ProposerParameters())
    store_labels = StoreLabels.read_store(store, proposer)
    for view, expected in zip(views, ([1], [], [0.4]), strict=True):
        example = Example.from_image(demo_frames[view.frame].image)
        example = replace(example, boxes=to_boxes(view.box), trust=np.array([0.4]), is_person=np.zeros(1, bool))
        assert store_labels.correct_example(example, proposer).trust.tolist() == expected


def test_a_site_is_learned_from_a_video_and_hidden_objects_score_lower(
    labelled_store, demo_frames, demo_video, tmp_path, monkeypatch
):
    """The two models that would be downloaded are replaced: one agrees with our proposer, and one has no masks."""
    store, named, hidden_view, _ = labelled_store
    shipped = Proposer(ProposerParameters())

    def detect_objects(images, _side_px):
        proposals = shipped.update(images[0].permute(1, 2, 0).byte().numpy())
        others = [ScoredBoxes(proposals.boxes.copy(), 0 * proposals.scores) for _ in range(3)]
        return [Detections(ScoredBoxes(proposals.boxes, proposals.scores), *others)]

    def segment_nothing(images, boxes_per_image):
        return [(np.zeros(images.shape[2:], np.uint16), boxes_per_image[0])]

    def compute_score(proposer, view):
        proposals = proposer.update(demo_frames[view.frame].image)
        return ((iou(view.box, proposals.boxes) > 0.6) * proposals.scores).max()

    monkeypatch.setattr(OwlVit, "download", lambda: SimpleNamespace(detect=detect_objects))
    monkeypatch.setattr(Sam, "download", lambda: SimpleNamespace(segment=segment_nothing))
    arguments = "site", demo_video, "--store", store, "-o", tmp_path, "--frames", 2, "--steps", 24
    train.main(list(map(str, arguments)), standalone_mode=False)
    learned = Proposer(ProposerParameters(network=str(tmp_path / "proposer.onnx")))
    assert compute_score(learned, hidden_view) / compute_score(learned, named) < 0.85 * compute_score(
        shipped, hidden_view
    ) / compute_score(shipped, named)
