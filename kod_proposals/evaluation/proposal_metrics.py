"""Metrics of proposals on still images. docs/evaluation.md defines them."""

from dataclasses import dataclass

import numpy as np

from kod_proposals.core.array_types import Boxes, FloatArray
from kod_proposals.core.boxes import iou
from kod_proposals.errors import InputError

MATCH_IOU_THRESHOLD = 0.5
STRICT_IOU_THRESHOLD = 0.7
REPORTED_PROPOSAL_COUNTS = (10, 20, 50, 67, 100, 200)


@dataclass
class ProposalCurves:
    """Metrics by the number of proposals: entry n - 1 of each curve is for the best n proposals of every image."""

    image_count: int
    object_count: int
    recall: FloatArray
    tight_recall: FloatArray  # At `STRICT_IOU_THRESHOLD`.
    average_best_overlap: FloatArray
    precision: FloatArray

    def compute_metrics(self) -> dict[str, float]:
        """Return the counts, and each curve's values at `REPORTED_PROPOSAL_COUNTS`."""
        curves = {
            "recall": self.recall,
            "abo": self.average_best_overlap,
            "recall0.7": self.tight_recall,
            "precision": self.precision,
        }
        metrics: dict[str, float] = {"images": self.image_count, "objects": self.object_count}
        for name, curve in curves.items():
            metrics |= {f"{name}@{count}": float(curve[count - 1]) for count in REPORTED_PROPOSAL_COUNTS}
        return metrics


def compute_proposal_curves(ground_truth: dict[str, Boxes], ranked_proposals: dict[str, Boxes]) -> ProposalCurves:
    """Compare boxes by image name. Each image's proposals are in descending order of score."""
    object_count = sum(len(boxes) for boxes in ground_truth.values())
    if not object_count:
        raise InputError("the labels hold no object")
    curve_length = max([REPORTED_PROPOSAL_COUNTS[-1], *map(len, ranked_proposals.values())])
    recalled_counts = np.zeros(curve_length)
    strictly_recalled_counts = np.zeros(curve_length)
    best_iou_sums = np.zeros(curve_length)
    true_positive_counts = np.zeros(curve_length)
    proposal_counts = np.zeros(curve_length)
    for image_name, object_boxes in ground_truth.items():
        proposals = ranked_proposals.get(image_name, ())
        ious = np.zeros((len(object_boxes), curve_length))
        ious[:, : len(proposals)] = iou(object_boxes, proposals)
        best_ious = np.maximum.accumulate(ious, axis=1)
        recalled_counts += (best_ious >= MATCH_IOU_THRESHOLD).sum(0)
        strictly_recalled_counts += (best_ious >= STRICT_IOU_THRESHOLD).sum(0)
        best_iou_sums += best_ious.sum(0)
        true_positive_counts += (ious >= MATCH_IOU_THRESHOLD).any(0).cumsum()
        proposal_counts += np.minimum(np.arange(curve_length) + 1, len(proposals))
    return ProposalCurves(
        image_count=len(ground_truth),
        object_count=object_count,
        recall=recalled_counts / object_count,
        tight_recall=strictly_recalled_counts / object_count,
        average_best_overlap=best_iou_sums / object_count,
        precision=true_positive_counts / np.maximum(proposal_counts, 1),
    )
