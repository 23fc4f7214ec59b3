"""The training losses: objectness, boxes, masks, embeddings and people, from labels and from a teacher network."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from kod_proposals.proposing.learned.decoding import CELL_STRIDE_PX, MASK_BASIS_COUNT, MASK_COEFFICIENT_COUNT
from kod_proposals.training.examples import NO_INSTANCE_ID
from kod_proposals.training.proposer.architecture import NetworkOutput
from kod_proposals.training.proposer.augmentation import (
    MASK_STRIDE,
    Batch,
    compute_areas,
    gather_rows,
    get_cell_centres,
)

MIN_CELLS_PER_OBJECT = 8
MAX_CELLS_PER_OBJECT = 48  # With too few, the many similar cells of a large object all score low.
IGNORED_OVERLAP_THRESHOLD = 0.45
MASKS_PER_VIEW = 20
EMBEDDINGS_PER_VIEW = 24
EMBEDDING_TEMPERATURE = 0.1
BOX_JITTER_DEVIATION = 0.05  # Of the box's size.
PERSON_POSITIVE_WEIGHT = 2.0
FACE_POSITIVE_WEIGHT = 8.0
LOSS_WEIGHTS = {
    "score": 1.0,
    "box": 1.5,
    "mask": 2.0,
    "embedding": 0.25,
    "people": 3.0,
    "teacher_score": 2.0,
    "teacher_box": 1.5,
    "teacher_embedding": 0.5,
    "teacher_people": 3.0,
    "teacher_features": 2.0,
}


class Assignment(NamedTuple):
    """Which of a view's C cells predict which of its M objects."""

    claims: Tensor  # (B, M, C): the overlap of the cell's box with the object where the object claims the cell, else 0.
    owner_rows: Tensor  # (B, C): the object with the highest claim.
    is_positive: Tensor  # (B, C).
    target_scores: Tensor  # (B, C).
    is_counted: Tensor  # (B, C): False where the cell's box lies on an ignored object.


def compute_label_losses(output: NetworkOutput, batch: Batch) -> dict[str, Tensor]:
    """Return the unweighted losses against the batch's labels, by their names in LOSS_WEIGHTS."""
    return compute_cell_losses(output.cells, batch) | {
        "embedding": _compute_embedding_loss(output.appearance, batch),
        "people": _compute_people_loss(output.people, batch),
    }


def compute_cell_losses(cells: Tensor, batch: Batch) -> dict[str, Tensor]:
    """Return the unweighted losses of the scores, boxes and masks."""
    logits, corners = _decode_cells(cells)
    assignment = assign_cells(batch, corners, logits.sigmoid())
    target_sum = assignment.target_scores.sum().clamp(min=10)
    score_losses = _compute_quality_focal_loss(logits, assignment.target_scores) * assignment.is_counted
    box_losses = 1 - _compute_generalised_iou(corners, gather_rows(batch.corners, assignment.owner_rows))
    box_weights = (assignment.target_scores + 0.1) * assignment.is_positive
    return {
        "score": score_losses.sum() / target_sum,
        "box": (box_losses * box_weights).sum() / target_sum,
        "mask": _compute_mask_loss(cells, batch, assignment),
    }


def compute_teacher_losses(output: NetworkOutput, teacher: NetworkOutput, batch: Batch) -> dict[str, Tensor]:
    """Return the unweighted distillation losses. `output.features` must be projected to the teacher's channels."""
    logits, corners = _decode_cells(output.cells)
    teacher_logits, teacher_corners = _decode_cells(teacher.cells)
    teacher_scores = teacher_logits.sigmoid()
    box_weights = teacher_scores**2
    box_losses = 1 - _compute_generalised_iou(corners, teacher_corners)
    embeddings = _pool_embeddings(output.appearance, batch.corners)
    similarities = (embeddings * _pool_embeddings(teacher.appearance, batch.corners)).sum(2)
    centred_features = teacher.features.float() - teacher.features.float().mean((0, 2, 3), keepdim=True)
    people_targets = teacher.people.float().sigmoid()
    return {
        "teacher_score": _compute_quality_focal_loss(logits, teacher_scores).sum() / box_weights.sum().clamp(min=10),
        "teacher_box": _compute_weighted_mean(box_losses, box_weights),
        "teacher_embedding": _compute_weighted_mean(1 - similarities, batch.trust > 0),
        "teacher_people": functional.binary_cross_entropy_with_logits(output.people.float(), people_targets),
        "teacher_features": (1 - functional.cosine_similarity(output.features.float(), centred_features)).mean(),
    }


@torch.no_grad()
def assign_cells(batch: Batch, corners: Tensor, scores: Tensor) -> Assignment:
    """Give each object the cells that already predict it best and lie nearest to its centre.

    `corners` (B, C, 4) and `scores` (B, C) are the cells' predictions. A cell's target score is its overlap with the
    object, times the object's trust.
    """
    overlaps, _ = _compute_iou_and_union(batch.corners[:, :, None], corners[:, None])
    is_ignored = (overlaps * (batch.trust == 0)[..., None]).amax(1) >= IGNORED_OVERLAP_THRESHOLD
    half_sizes = ((batch.corners[..., 2:] - batch.corners[..., :2]) / 2).clamp(min=0.75 * CELL_STRIDE_PX)
    centres = get_cell_centres(batch.images.shape[2], CELL_STRIDE_PX)
    squared_x, squared_y = _compute_squared_offsets(centres, batch.corners, half_sizes)
    is_eligible = (torch.maximum(squared_x, squared_y) < 1) & (batch.trust > 0)[..., None]
    fitness = (overlaps + 0.02) ** 3 * scores[:, None] ** 0.3 * (-squared_x - squared_y).exp() * is_eligible
    mean_sides = 2 * (half_sizes[..., 0] * half_sizes[..., 1]).sqrt()
    cell_counts = (1.3 * mean_sides / CELL_STRIDE_PX).long().clamp(MIN_CELLS_PER_OBJECT, MAX_CELLS_PER_OBJECT)
    min_fitness = fitness.topk(MAX_CELLS_PER_OBJECT).values.gather(2, cell_counts[..., None] - 1)
    claims = torch.where((fitness >= min_fitness) & (fitness > 0), overlaps + 1e-3, 0)
    best_claims, owner_rows = claims.max(1)
    is_positive = best_claims > 0
    target_scores = best_claims.clamp(max=1) * batch.trust.gather(1, owner_rows).clamp(min=0)
    return Assignment(claims, owner_rows, is_positive, target_scores, is_positive | ~is_ignored)


def _decode_cells(cells: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (B, C) objectness logits and the (B, C, 4) corners in pixels."""
    values = cells[:, :5].flatten(2).mT
    centres = get_cell_centres(CELL_STRIDE_PX * cells.shape[2], CELL_STRIDE_PX)
    distances = CELL_STRIDE_PX * values[..., 1:].clamp(max=5).exp()
    return values[..., 0], torch.cat([centres - distances[..., :2], centres + distances[..., 2:]], 2)


def _compute_weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights).sum() / weights.sum().clamp(min=1)


def _compute_quality_focal_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """The loss of Li et al. (2020), elementwise."""
    entropies = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    return entropies * (logits.sigmoid() - targets) ** 2


def _compute_iou_and_union(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    widths = torch.minimum(first[..., 2], second[..., 2]) - torch.maximum(first[..., 0], second[..., 0])
    heights = torch.minimum(first[..., 3], second[..., 3]) - torch.maximum(first[..., 1], second[..., 1])
    intersections = widths.clamp(min=0) * heights.clamp(min=0)
    unions = compute_areas(first) + compute_areas(second) - intersections + 1e-6
    return intersections / unions, unions


def _compute_generalised_iou(first: Tensor, second: Tensor) -> Tensor:
    overlaps, unions = _compute_iou_and_union(first, second)
    hulls = torch.maximum(first[..., 2:], second[..., 2:]) - torch.minimum(first[..., :2], second[..., :2])
    return overlaps - 1 + unions / (hulls[..., 0] * hulls[..., 1] + 1e-6)


def _compute_squared_offsets(points: Tensor, corners: Tensor, half_sizes: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (B, M, N) squared x and y offsets of N `points` from the boxes' centres, in half sizes."""
    centres = (corners[..., :2] + corners[..., 2:]) / 2
    squared_x = ((points[:, 0] - centres[..., :1]) / half_sizes[..., :1]) ** 2
    squared_y = ((points[:, 1] - centres[..., 1:]) / half_sizes[..., 1:]) ** 2
    return squared_x, squared_y


def _compute_mask_loss(cells: Tensor, batch: Batch, assignment: Assignment) -> Tensor:
    """The cross-entropy inside the boxes of some masked objects, each predicted by one of its better cells."""
    claims, cell_indices = (assignment.claims * (1 + 0.3 * torch.rand_like(assignment.claims[:, :1]))).max(2)
    priorities, rows = (torch.rand_like(claims) * (claims > 0)).topk(MASKS_PER_VIEW)
    coefficients = gather_rows(cells[:, 5 : 5 + MASK_COEFFICIENT_COUNT].flatten(2).mT, cell_indices.gather(1, rows))
    bases = (
        cells[:, 5 + MASK_COEFFICIENT_COUNT :]
        .unflatten(1, (2, 2, MASK_BASIS_COUNT))
        .permute(0, 3, 4, 1, 5, 2)
        .flatten(2)
    )
    corners = gather_rows(batch.corners, rows)
    half_sizes = ((corners[..., 2:] - corners[..., :2]) / 2).clamp(min=0.5)
    points = get_cell_centres(batch.images.shape[2], MASK_STRIDE)
    squared_x, squared_y = _compute_squared_offsets(points, corners, half_sizes)
    is_inside = torch.maximum(squared_x, squared_y) <= 1
    logits = coefficients[..., :MASK_BASIS_COUNT] @ bases + coefficients[..., -2:-1]
    logits = logits + coefficients[..., -1:] * (squared_x + squared_y).clamp(max=2)
    regions = batch.regions[..., MASK_STRIDE // 2 :: MASK_STRIDE, MASK_STRIDE // 2 :: MASK_STRIDE].flatten(2)
    targets = regions == rows[..., None] + 1
    entropies = functional.binary_cross_entropy_with_logits(logits, targets.float(), reduction="none")
    object_losses = (entropies * is_inside).sum(2) / is_inside.sum(2).clamp(min=1)
    return _compute_weighted_mean(object_losses, (priorities > 0) & (targets & is_inside).any(2))


def _pool_embeddings(appearance: Tensor, corners: Tensor) -> Tensor:
    """Return (B, M, D) unit vectors from 3x3 samples in each box, as `proposing.cells` pools them."""
    fractions = torch.arange(1, 4, device=corners.device) / 4
    offsets = torch.cartesian_prod(fractions, fractions)
    points = corners[:, :, None, :2] + offsets * (corners[:, :, None, 2:] - corners[:, :, None, :2])
    grid = points / (CELL_STRIDE_PX * appearance.shape[2]) - 1
    samples = functional.grid_sample(appearance.float(), grid, padding_mode="border", align_corners=False)
    return functional.normalize(samples.sum(3).mT, dim=2)


def _compute_embedding_loss(appearance: Tensor, batch: Batch) -> Tensor:
    """The supervised contrastive loss (Khosla et al., 2020) over the objects of all views, with inexact boxes."""
    is_known = (batch.trust > 0) & (batch.instance_ids != NO_INSTANCE_ID)
    priorities, rows = (batch.trust * is_known).topk(EMBEDDINGS_PER_VIEW)
    corners = gather_rows(batch.corners, rows)
    sizes = (corners[..., 2:] - corners[..., :2]).repeat(1, 1, 2)
    corners = corners + BOX_JITTER_DEVIATION * sizes * torch.randn_like(corners)
    embeddings = _pool_embeddings(appearance, corners).flatten(0, 1)
    instance_ids = batch.instance_ids.gather(1, rows).flatten()
    is_valid = priorities.flatten() > 0
    is_pair = is_valid & is_valid[:, None] & ~torch.eye(len(is_valid), dtype=torch.bool, device=rows.device)
    is_match = is_pair & (instance_ids == instance_ids[:, None])
    logits = (embeddings @ embeddings.T / EMBEDDING_TEMPERATURE).masked_fill(~is_pair, -1e4)
    return _compute_weighted_mean(-logits.log_softmax(1), is_match)


def _compute_people_loss(logits: Tensor, batch: Batch) -> Tensor:
    persons, faces = batch.people.unbind(1)
    weights = torch.stack([1 + (PERSON_POSITIVE_WEIGHT - 1) * persons, 1 + (FACE_POSITIVE_WEIGHT - 1) * faces], 1)
    entropies = functional.binary_cross_entropy_with_logits(logits.float(), batch.people, weights, reduction="none")
    return _compute_weighted_mean(entropies.mean((1, 2, 3)), batch.has_people_labels)
