"""Merges the detections of several models, and adds them to an example's labels."""

from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np

from kod_proposals.core.array_types import Boxes, ByteArray, Scores
from kod_proposals.core.boxes import intersection_over_area, iou, non_max_suppression, sum_over_boxes
from kod_proposals.training.examples import NO_INSTANCE_ID, Example
from kod_proposals.training.pseudo_labels.owl_vit import Detections, ScoredBoxes

AGREEMENT_OVERLAP = 0.55
SUPPRESSION_OVERLAP = 0.45
KNOWN_OBJECT_OVERLAP = 0.35
NESTED_FRACTION = 0.8
NESTING_PENALTY = 0.6
CERTAIN_FIXTURE_SCORE = 0.08
FIXTURE_PENALTY = 0.8
IGNORED_SCORE_THRESHOLD = 0.2  # From this score, a box is not background.
TRAINED_SCORE_THRESHOLD = 0.31  # From this score, a box is an object.
TRUSTED_SCORE_THRESHOLD = 0.7  # From this score, a box has MAX_MODEL_TRUST.
MAX_MODEL_TRUST = 0.95
MAX_NOBODY_PROBABILITY = 0.03  # Below this probability of a person, an image without people labels shows nobody.
FACE_ON_PERSON_THRESHOLD = 0.06
FACE_ALONE_THRESHOLD = 0.2  # For a face outside the labelled persons, as in a portrait on a wall.


class Vote(NamedTuple):
    """One model's objects, and the weight of its scores. The weights of all models sum to about 1."""

    objects: ScoredBoxes
    weight: float


def merge_votes(votes: list[Vote]) -> ScoredBoxes:
    """Return distinct boxes with their weighted mean scores.

    The weaker of two nested boxes is probably a part or a group, so it is penalised by the stronger one's score.
    """
    boxes = np.vstack([vote.objects.boxes for vote in votes])
    scores = np.sum([vote.weight * get_matching_scores(boxes, vote.objects) for vote in votes], 0)
    # Among boxes with equal votes, the one with the highest score from its own model remains.
    own_scores = np.concatenate([vote.weight * vote.objects.scores for vote in votes])
    rows = non_max_suppression(boxes, scores + 0.02 * own_scores, SUPPRESSION_OVERLAP)
    boxes = boxes[rows]
    scores = scores[rows]
    inside_fractions = intersection_over_area(boxes, boxes)
    is_nested = np.maximum(inside_fractions, inside_fractions.T) > NESTED_FRACTION
    rival_scores = (is_nested * (scores > scores[:, None]) * scores).max(1, initial=0)
    return ScoredBoxes(boxes, scores * (1 - NESTING_PENALTY * rival_scores))


def get_matching_scores(boxes: Boxes, others: ScoredBoxes) -> Scores:
    """Return, per box, the highest score among the `others` that overlap it closely, or 0."""
    return ((iou(boxes, others.boxes) > AGREEMENT_OVERLAP) * others.scores).max(1, initial=0)


def penalise_fixtures(objects: ScoredBoxes, passes: list[Detections]) -> ScoredBoxes:
    """Lower the scores of switches, taps, handles and other built-in things."""
    fixture_scores = np.mean([get_matching_scores(objects.boxes, found.fixtures) for found in passes], 0)
    penalties = FIXTURE_PENALTY * np.minimum(fixture_scores / CERTAIN_FIXTURE_SCORE, 1)
    return ScoredBoxes(objects.boxes, objects.scores * (1 - penalties))


def add_objects(example: Example, objects: ScoredBoxes) -> Example:
    """Append the `objects` that the example's labels lack, best first."""
    known_boxes = example.boxes[example.trust > 0]
    is_nested = (intersection_over_area(objects.boxes, known_boxes) > NESTED_FRACTION).any(1)
    scores = objects.scores * (1 - NESTING_PENALTY * is_nested)
    is_new = iou(objects.boxes, known_boxes).max(1, initial=0) < KNOWN_OBJECT_OVERLAP
    rows = np.flatnonzero(is_new & (scores >= IGNORED_SCORE_THRESHOLD))
    rows = rows[np.argsort(-scores[rows], kind="stable")]
    trust = MAX_MODEL_TRUST * np.minimum(scores[rows] / TRUSTED_SCORE_THRESHOLD, 1)
    instance_ids = example.instance_ids
    if instance_ids is not None:
        instance_ids = np.append(instance_ids, np.full(len(rows), NO_INSTANCE_ID))
    return replace(
        example,
        boxes=np.vstack([example.boxes, objects.boxes[rows]]),
        trust=np.append(example.trust, trust * (scores[rows] >= TRAINED_SCORE_THRESHOLD)),
        is_person=np.append(example.is_person, np.zeros(len(rows), bool)),
        instance_ids=instance_ids,
    )


def label_people(example: Example, passes: list[Detections]) -> ByteArray | None:
    """Return the example's `people` with the masks of its persons and with faces, or None if they are uncertain."""
    if example.people is None:
        person_probability = max(np.append(found.persons.scores, found.faces.scores).max() for found in passes)
        shows_nobody = person_probability < MAX_NOBODY_PROBABILITY
        return np.zeros((*example.image.shape[:2], 2), np.uint8) if shows_nobody else None
    persons = np.maximum(example.people[..., 0], example.paint_persons())
    face_boxes, face_scores = merge_votes([Vote(found.faces, 1 / len(passes)) for found in passes])
    person_sums, areas = sum_over_boxes(cv2.integral((persons > 127).view(np.uint8)), face_boxes)
    thresholds = np.where(person_sums > areas / 2, FACE_ON_PERSON_THRESHOLD, FACE_ALONE_THRESHOLD)
    faces = np.zeros_like(persons)
    for x, y, width, height in face_boxes[face_scores >= thresholds].tolist():
        cv2.ellipse(faces, ((x + width / 2, y + height / 2), (width, height), 0), (255,), cv2.FILLED)
    return np.dstack([np.maximum(persons, faces), faces])
