"""Builds augmented batches on the training device: random homographies, then pasted objects, then camera effects."""

import math
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from kod_proposals.core.images import WORKING_SIDE_PX
from kod_proposals.proposing.learned.decoding import CELL_STRIDE_PX
from kod_proposals.training.device import get_device
from kod_proposals.training.proposer.camera_effects import apply_camera_effects, sample_uniform
from kod_proposals.training.proposer.dataset import MAX_OBJECT_COUNT, PADDING_TRUST, Dataset
from kod_proposals.training.proposer.vision_transformer import INPUT_MEAN

MASK_STRIDE = CELL_STRIDE_PX // 2
PAIR_LOG_ZOOM_RANGE = (-0.3, 0.4)
VIEW_LOG_ZOOM_RANGE = (-0.25, 0.25)
LOG_STRETCH_RANGE = (-0.15, 0.15)
CLOSE_UP_PROBABILITY = 0.1
CLOSE_UP_LOG_ZOOM = 0.6
MAX_ROLL_RAD = 0.4
MAX_TILT = 0.4
RIGHT_ANGLE_PROBABILITY = 0.07
PERSON_RIGHT_ANGLE_PROBABILITY = 0.3  # Images with people are rotated more often, since people lie down.
MIN_VISIBLE_FRACTION = 0.25
MIN_BOX_SIDE_PX = 6
MIN_BOX_AREA_PX = 110
PASTE_PROBABILITY = 0.2
PASTED_OBJECT_COUNT = 8
MAX_PASTED_AREA_FRACTION = 0.1
MAX_COVERED_FRACTION = 0.5


class Batch(NamedTuple):
    """B square views with a side of S pixels, each with M rows of objects."""

    images: Tensor  # (B, 3, S, S): BGR from 0 to 255.
    regions: Tensor  # (B, 1, S, S): row + 1 on each object's mask.
    people: Tensor  # (B, 2, S / CELL_STRIDE_PX, S / CELL_STRIDE_PX): the coverage by persons and by faces, from 0 to 1.
    has_people_labels: Tensor  # (B,).
    corners: Tensor  # (B, M, 4): left, top, right and bottom, in pixels.
    trust: Tensor  # (B, M): the score of a perfect box; 0 for an ignored object; PADDING_TRUST for an empty row.
    instance_ids: Tensor  # (B, M).


@cache
def get_cell_centres(side_px: int, stride: int) -> Tensor:
    """Return the (x, y) centres of a square image's cells in pixels, row by row."""
    axis = (torch.arange(side_px // stride, device=get_device()) + 0.5) * stride
    return torch.stack(torch.meshgrid(axis, axis, indexing="xy"), 2).flatten(0, 1)


@cache
def _get_unit_octagon() -> Tensor:
    """A rotated box's corners overstate most objects and an ellipse understates them, so boxes warp as octagons."""
    vertices = [(0.2, 0), (0.8, 0), (1, 0.2), (1, 0.8), (0.8, 1), (0.2, 1), (0, 0.8), (0, 0.2)]
    return torch.tensor(vertices, device=get_device())


@torch.no_grad()
def sample_batch(dataset: Dataset, batch_size: int, side_px: int) -> Batch:
    """Draw an even `batch_size` of views from PyTorch's generator. Views 2k and 2k + 1 show the same objects."""
    indices = dataset.sample_pairs(batch_size // 2)
    batch = _warp_examples(dataset, indices, side_px)
    batch = _paste_objects(batch, dataset.is_person[indices])
    return batch._replace(images=apply_camera_effects(batch.images))


def _sample_per_pair(low: float, high: float, batch_size: int, *shape: int) -> Tensor:
    return sample_uniform(low, high, batch_size // 2, *shape).repeat_interleave(2, 0)


def _sample_homographies(extents: Tensor, has_person: Tensor, side_px: int) -> Tensor:
    """Return (B, 3, 3) maps from a view's pixels, relative to its centre, to the example's unit square."""
    count = len(extents)
    log_zoom = _sample_per_pair(*PAIR_LOG_ZOOM_RANGE, count) + sample_uniform(*VIEW_LOG_ZOOM_RANGE, count)
    log_zoom += CLOSE_UP_LOG_ZOOM * (_sample_per_pair(0, 1, count) < CLOSE_UP_PROBABILITY)
    sizes = WORKING_SIDE_PX * extents * (log_zoom[:, None] + sample_uniform(*LOG_STRETCH_RANGE, count, 2)).exp()
    offsets = _sample_per_pair(-1, 1, count, 2) + sample_uniform(-0.3, 0.3, count, 2)
    centres = 0.5 + offsets * ((0.5 - side_px / 2 / sizes).abs() + 0.03)
    right_angle_probability = torch.where(has_person, PERSON_RIGHT_ANGLE_PROBABILITY, RIGHT_ANGLE_PROBABILITY)
    right_angle_counts = _sample_per_pair(1, 4, count).floor() * (
        _sample_per_pair(0, 1, count) < right_angle_probability
    )
    angles = MAX_ROLL_RAD * (1 + has_person) * sample_uniform(-1, 1, count) ** 3 + right_angle_counts * math.pi / 2
    mirror = torch.where(sample_uniform(0, 1, count) < 0.5, -1.0, 1.0)
    rotations = torch.stack([angles.cos() * mirror, -angles.sin(), angles.sin() * mirror, angles.cos()], 1)
    tilts = sample_uniform(-MAX_TILT, MAX_TILT, count, 2) / side_px
    matrices = torch.ones(count, 3, 3, device=extents.device)
    matrices[:, :2, :2] = rotations.view(-1, 2, 2) / sizes[..., None] + centres[..., None] * tilts[:, None]
    matrices[:, :2, 2] = centres
    matrices[:, 2, :2] = tilts
    return matrices


def _project_points(matrices: Tensor, points: Tensor) -> Tensor:
    """Apply (B, 3, 3) homographies to (B, N, 2) points. A matrix product would run in reduced precision."""
    columns = matrices[:, None].unbind(3)
    projected = points[..., :1] * columns[0] + points[..., 1:] * columns[1] + columns[2]
    return projected[..., :2] / projected[..., 2:].clamp(min=0.05)


def _warp_examples(dataset: Dataset, indices: Tensor, side_px: int) -> Batch:
    count = len(indices)
    people = dataset.people[indices].permute(0, 3, 1, 2).float() / 255
    matrices = _sample_homographies(dataset.extents[indices], people.amax((1, 2, 3)) > 0.5, side_px)

    def compute_grid(stride: int) -> Tensor:
        points = _project_points(matrices, get_cell_centres(side_px, stride)[None] - side_px / 2)
        return 2 * points.view(count, side_px // stride, -1, 2) - 1

    grid = compute_grid(1)
    images = dataset.images[indices].permute(0, 3, 1, 2).float() - INPUT_MEAN
    regions = dataset.regions[indices][:, None].float()
    people = functional.grid_sample(people, compute_grid(MASK_STRIDE), align_corners=False)

    corners = dataset.corners[indices][:, :, None]
    outlines = corners[..., :2] + _get_unit_octagon() * (corners[..., 2:] - corners[..., :2])
    outlines = _project_points(torch.linalg.inv_ex(matrices)[0], outlines.flatten(1, 2)) + side_px / 2
    outlines = outlines.view(count, MAX_OBJECT_COUNT, -1, 2)
    untruncated = torch.cat([outlines.amin(2), outlines.amax(2)], 2)
    corners = untruncated.clamp(0, side_px)
    areas = compute_areas(corners)
    min_sides = (corners[..., 2:] - corners[..., :2]).amin(2)
    is_usable = areas > (MIN_VISIBLE_FRACTION * compute_areas(untruncated)).clamp(min=MIN_BOX_AREA_PX)
    is_usable &= min_sides > MIN_BOX_SIDE_PX
    trust = dataset.trust[indices]
    return Batch(
        images=functional.grid_sample(images, grid, align_corners=False) + INPUT_MEAN,
        regions=functional.grid_sample(regions, grid, "nearest", align_corners=False),
        people=functional.avg_pool2d(people, CELL_STRIDE_PX // MASK_STRIDE),
        has_people_labels=dataset.has_people_labels[indices],
        corners=corners,
        trust=torch.where((trust < 0) | (min_sides < 1), PADDING_TRUST, trust * is_usable),
        instance_ids=dataset.instance_ids[indices],
    )


def compute_areas(corners: Tensor) -> Tensor:
    """Return the areas of (..., 4) boxes that are given as left, top, right and bottom."""
    return (corners[..., 2] - corners[..., 0]) * (corners[..., 3] - corners[..., 1])


def gather_rows(values: Tensor, rows: Tensor) -> Tensor:
    """Return the (B, K) `rows` of each view's (B, M, ...) `values`."""
    return values[torch.arange(len(rows), device=rows.device)[:, None], rows]


def _paste_objects(batch: Batch, is_person: Tensor) -> Batch:
    """Paste masked objects from the previous pair into some views, so that embeddings cannot rely on the background."""
    count, _, _, side_px = batch.images.shape
    source = Batch(*(values.roll(2, 0) for values in batch))
    source_rows = source.regions.long().flatten(1)
    has_mask = torch.zeros(count, MAX_OBJECT_COUNT + 1, device=source_rows.device)
    has_mask.scatter_(1, source_rows[:, ::7], 1.0)
    is_eligible = (source.trust > 0.5) & (has_mask[:, 1:] > 0) & ~is_person.roll(2, 0)
    is_eligible &= compute_areas(source.corners) < MAX_PASTED_AREA_FRACTION * side_px**2
    is_eligible &= sample_uniform(0, 1, count, 1) < PASTE_PROBABILITY
    priorities, rows = (torch.rand_like(source.trust) * is_eligible).topk(PASTED_OBJECT_COUNT)
    is_pasted = priorities > 0

    new_values = (MAX_OBJECT_COUNT + 1.0 + torch.arange(PASTED_OBJECT_COUNT, device=rows.device)) * is_pasted
    value_table = torch.zeros_like(has_mask).scatter_(1, rows + 1, new_values)
    pasted_regions = value_table.gather(1, source_rows).view_as(batch.regions)
    alpha = functional.avg_pool2d((pasted_regions > 0).float(), 3, 1, 1)
    cell_alpha = functional.avg_pool2d(alpha, CELL_STRIDE_PX)

    centres = get_cell_centres(side_px, CELL_STRIDE_PX)
    is_inside = ((centres > batch.corners[:, :, None, :2]) & (centres < batch.corners[:, :, None, 2:])).all(3)
    covered_fractions = (is_inside * cell_alpha.flatten(2)).sum(2) / is_inside.sum(2).clamp(min=1)
    own_trust = torch.where(covered_fractions > MAX_COVERED_FRACTION, batch.trust.clamp(max=0), batch.trust)
    return Batch(
        images=batch.images.lerp(source.images, alpha),
        regions=torch.where(pasted_regions > 0, pasted_regions, batch.regions),
        people=batch.people * (1 - cell_alpha),
        has_people_labels=batch.has_people_labels,
        corners=torch.cat([batch.corners, gather_rows(source.corners, rows)], 1),
        trust=torch.cat([own_trust, torch.where(is_pasted, gather_rows(source.trust, rows), PADDING_TRUST)], 1),
        instance_ids=torch.cat([batch.instance_ids, gather_rows(source.instance_ids, rows)], 1),
    )
