"""How the models' detections become labels."""

from dataclasses import replace

import numpy as np
import pytest

from kod_proposals.core.boxes import to_boxes
from kod_proposals.training.examples import Example
from kod_proposals.training.pseudo_labels.owl_vit import Detections, ScoredBoxes
from kod_proposals.training.pseudo_labels.voting import Vote, add_objects, label_people, merge_votes, penalise_fixtures

BOXES = to_boxes([(50, 60, 50, 60), (130, 100, 50, 60), (210, 70, 50, 60)])
UNLABELLED = Example.from_image(np.zeros((240, 320, 3), np.uint8))
NOTHING = ScoredBoxes(BOXES, np.zeros(3))
NO_DETECTIONS = Detections(NOTHING, NOTHING, NOTHING, NOTHING)


def test_votes_are_averaged_and_a_part_is_penalised():
    boxes = to_boxes([(0, 0, 100, 100), (10, 10, 30, 30), (200, 0, 50, 50)])
    first = Vote(ScoredBoxes(boxes[:2], np.array([0.9, 0.6])), 0.5)
    second = Vote(ScoredBoxes(to_boxes([(2, 0, 100, 100), *boxes[1:]]), np.array([0.7, 0.6, 0.6])), 0.5)
    merged = merge_votes([first, second])
    assert merged.boxes.tolist() == boxes.tolist()
    assert merged.scores == pytest.approx([0.8, 0.6 * (1 - 0.6 * 0.8), 0.3])


def test_detections_complete_the_labels_and_never_repeat_them():
    labelled = replace(UNLABELLED, boxes=BOXES[:1], trust=np.ones(1), is_person=np.zeros(1, bool))
    objects = ScoredBoxes(np.vstack([BOXES, [0, 0, 20, 20]]), np.array([0.9, 0.9, 0.25, 0.1]))
    completed = add_objects(labelled, objects)
    assert completed.boxes.tolist() == BOXES.tolist()
    assert completed.trust.tolist() == [1, 0.95, 0]


def test_a_fixture_becomes_background():
    detections = NO_DETECTIONS._replace(fixtures=ScoredBoxes(BOXES, np.array([0.3, 0, -0.2])))
    objects = penalise_fixtures(ScoredBoxes(BOXES, np.full(3, 0.8)), [detections])
    assert add_objects(UNLABELLED, objects).boxes.tolist() == BOXES[1:].tolist()


def test_an_image_in_which_no_person_is_detected_is_labelled_as_empty():
    assert label_people(UNLABELLED, [NO_DETECTIONS]).max() == 0


def test_an_image_with_a_possible_unlabelled_person_has_no_people_labels():
    assert label_people(UNLABELLED, [NO_DETECTIONS._replace(persons=ScoredBoxes(BOXES, np.full(3, 0.1)))]) is None


def test_a_doubtful_face_counts_only_on_a_labelled_person():
    people = np.zeros((240, 320, 2), np.uint8)
    people[:, :110, 0] = 255
    detections = NO_DETECTIONS._replace(faces=ScoredBoxes(BOXES, np.array([0.1, 0.1, 0.5])))
    faces = label_people(replace(UNLABELLED, people=people), [detections])[..., 1]
    assert [faces[y + 30, x + 25] for x, y in BOXES[:, :2].astype(int)] == [255, 0, 255]
