"""Completes labels with models: OWL-ViT and a proposer vote on boxes, and SAM gives their masks."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from torch import Tensor

from kod_proposals.core.array_types import Indices
from kod_proposals.core.boxes import compute_areas
from kod_proposals.training.device import to_image_batch
from kod_proposals.training.examples import Example
from kod_proposals.training.proposer.dataset import MAX_OBJECT_COUNT
from kod_proposals.training.pseudo_labels.owl_vit import Detections, OwlVit, ScoredBoxes
from kod_proposals.training.pseudo_labels.sam import Sam
from kod_proposals.training.pseudo_labels.voting import Vote, add_objects, label_people, merge_votes, penalise_fixtures

DETECTOR_WEIGHT = 0.55  # The proposer has the rest.
PASSES = ((768, False), (960, True))  # OWL-ViT's input size in pixels, and whether the image is mirrored.


class PseudoLabelEnsemble:
    """`propose` maps (B, 3, H, W) BGR images to each one's proposals."""

    def __init__(self, detector: OwlVit, segmenter: Sam, propose: Callable[[Tensor], list[ScoredBoxes]]) -> None:
        self._detector = detector
        self._segmenter = segmenter
        self._propose = propose

    def complete_examples(self, examples: list[Example]) -> list[Example]:
        """Add the objects, masks and faces that the labels lack. All images must have one size."""
        images = to_image_batch([example.image for example in examples])
        completed = []
        all_votes, all_passes = self.collect_votes(images)
        for example, votes, passes in zip(examples, all_votes, all_passes, strict=True):
            completed.append(add_objects(example, penalise_fixtures(merge_votes(votes), passes)))
        return self.add_masks(images, completed, all_passes)

    def collect_votes(self, images: Tensor) -> tuple[list[list[Vote]], list[list[Detections]]]:
        """Return, per image, all models' votes and the detections of each of OWL-ViT's passes."""
        all_votes: list[list[Vote]] = [[] for _ in images]
        all_passes: list[list[Detections]] = [[] for _ in images]
        for side_px, is_mirrored in PASSES:
            inputs = images.flip(3) if is_mirrored else images
            results = zip(self._detector.detect(inputs, side_px), self._propose(inputs), strict=True)
            for index, (detections, proposals) in enumerate(results):
                if is_mirrored:
                    for boxes, _ in (*detections, proposals):
                        boxes[:, 0] = images.shape[3] - boxes[:, 0] - boxes[:, 2]
                all_votes[index].append(Vote(detections.objects, DETECTOR_WEIGHT / len(PASSES)))
                all_votes[index].append(Vote(proposals, (1 - DETECTOR_WEIGHT) / len(PASSES)))
                all_passes[index].append(detections)
        return all_votes, all_passes

    def add_masks(self, images: Tensor, examples: list[Example], all_passes: list[list[Detections]]) -> list[Example]:
        """Segment the objects that have no mask, fit the model-labelled boxes to their masks, and label people."""
        all_rows = [_find_unmasked_rows(example) for example in examples]
        prompts = [example.boxes[rows] for example, rows in zip(examples, all_rows, strict=True)]
        completed = []
        results = zip(examples, all_rows, self._segmenter.segment(images, prompts), all_passes, strict=True)
        for example, rows, (new_regions, mask_boxes), passes in results:
            boxes = example.boxes.copy()
            is_model_labelled = example.trust[rows, None] < 1
            boxes[rows] = np.where(is_model_labelled, (boxes[rows] + mask_boxes) / 2, boxes[rows])
            new_regions = np.append(0, rows + 1).astype(np.uint16)[new_regions]
            areas = np.append(np.inf, compute_areas(boxes))
            regions = np.where(areas[new_regions] < areas[example.regions], new_regions, example.regions)
            masked = replace(example, boxes=boxes, regions=regions)
            masked.people = label_people(masked, passes)
            completed.append(masked)
        return completed


def _find_unmasked_rows(example: Example) -> Indices:
    pixel_counts = np.bincount(example.regions.ravel(), minlength=len(example.boxes) + 1)[1:]
    return np.flatnonzero((pixel_counts == 0) & (example.trust > 0))[:MAX_OBJECT_COUNT]
