"""The augmented batches, and the assignment of cells to objects."""

import cv2
import numpy as np
import pytest
import torch

from kod_proposals.errors import InputError
from kod_proposals.training.examples import NO_INSTANCE_ID, Example
from kod_proposals.training.proposer.augmentation import compute_areas, get_cell_centres, sample_batch
from kod_proposals.training.proposer.dataset import build_dataset
from kod_proposals.training.proposer.losses import assign_cells

VIEW_SIZE_PX = 256


def make_example(instance_ids=None):
    """Six white discs on black, of which the first is a person."""
    centres = [(x, y) for y in (190, 290) for x in (220, 320, 420)]
    regions = np.zeros((480, 640), np.uint16)
    for row, centre in enumerate(centres):
        cv2.circle(regions, centre, 25, (row + 1,), cv2.FILLED)
    image = np.repeat(255 * (regions > 0)[..., None], 3, 2).astype(np.uint8)
    boxes = np.array([(x - 25, y - 25, 51, 51) for x, y in centres], float)
    people = np.repeat(255 * (regions == 1)[..., None], 2, 2).astype(np.uint8)
    return Example(image, regions, boxes, np.ones(6), np.arange(6) == 0, people, instance_ids)


@pytest.fixture(scope="module", params=range(3))
def batch(request):
    torch.manual_seed(request.param)
    return sample_batch(build_dataset([make_example(), make_example()]), 16, VIEW_SIZE_PX)


def test_each_mask_lies_inside_its_box(batch):
    for view, row in (batch.trust > 0).nonzero():
        ys, xs = (batch.regions[view, 0] == row + 1).nonzero().T
        left, top, right, bottom = batch.corners[view, row]
        assert ((xs > left - 6) & (xs < right + 6) & (ys > top - 6) & (ys < bottom + 6)).all()


def test_masks_fill_their_boxes(batch):
    views, rows = (batch.trust > 0).nonzero().T
    pixel_counts = (batch.regions[views, 0] == rows[:, None, None] + 1).sum((1, 2))
    assert (pixel_counts / compute_areas(batch.corners[views, rows])).median() > 0.6


def test_masks_cover_the_bright_pixels(batch):
    is_masked = batch.regions[:, 0] > 0
    assert batch.images.mean(1)[is_masked].median() > 100 > batch.images.mean(1)[~is_masked].median()


def test_the_person_map_follows_the_person(batch):
    expected = torch.nn.functional.avg_pool2d((batch.regions == 1).float(), 8)
    assert (batch.people - expected).abs().sum() < 0.3 * 2 * expected.sum()


def test_cells_are_assigned_only_to_trusted_objects_around_them(batch):
    centres = get_cell_centres(VIEW_SIZE_PX, 8)
    predicted = torch.cat([centres - 25, centres + 25], 1).expand(len(batch.images), -1, -1)
    assignment = assign_cells(batch, predicted, torch.full(predicted.shape[:2], 0.5))
    views, cells = assignment.is_positive.nonzero().T
    rows = assignment.owner_rows[views, cells]
    corners = batch.corners[views, rows]
    assert len(cells) > 100
    assert (batch.trust[views, rows] > 0).all()
    assert ((centres[cells] > corners[:, :2] - 6) & (centres[cells] < corners[:, 2:] + 6)).all()


def test_video_frames_are_paired_with_frames_that_show_the_same_objects():
    frame_ids = [np.arange(6), np.arange(6) + 3, np.arange(6) + 100, np.full(6, NO_INSTANCE_ID)]
    dataset = build_dataset([*map(make_example, frame_ids), make_example()])
    pairs = dataset.sample_pairs(200).view(-1, 2).tolist()
    assert set(map(tuple, pairs)) == {(0, 1), (1, 0), (2, 2), (3, 3), (4, 4)}


def test_images_without_any_object_are_rejected():
    with pytest.raises(InputError, match="none of the 1 images"):
        build_dataset([Example.from_image(np.zeros((64, 64, 3), np.uint8))])
