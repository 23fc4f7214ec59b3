"""Box transfer: descriptors, alignment, selection and the database."""

import itertools
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import cv2
import numpy as np
import pytest
from helpers.annotated_scenes import ANNOTATED_SCENES
from helpers.paths import TEST_DATA_DIRECTORY
from hypothesis import given
from hypothesis import strategies as st

from kod_proposals.core.boxes import iou, to_boxes
from kod_proposals.errors import InputError
from kod_proposals.presets import load_parameters
from kod_proposals.proposing.proposer import Proposer
from kod_proposals.proposing.transfer.alignment import BoxAligner
from kod_proposals.proposing.transfer.database import TransferDatabase, add_images
from kod_proposals.proposing.transfer.descriptors import compute_dense_sift, compute_orientation_maps
from kod_proposals.proposing.transfer.retrieval_features import THUMBNAIL_SIDE_PX, make_thumbnail
from kod_proposals.proposing.transfer.selection import maximise_coverage
from kod_proposals.proposing.transfer.sift_flow import (
    DISPLACEMENT_WEIGHT,
    MAX_SMOOTHNESS_COST,
    REFERENCE_SIDE_PX,
    SMOOTHNESS_WEIGHT,
    build_pyramid,
    compute_sift_flow,
    propagate_beliefs,
)


def warp_image(image, shift_x, shift_y, scale=1.0):
    transform = np.array([[scale, 0, shift_x], [0, scale, shift_y]], float)
    return cv2.warpAffine(image, transform, image.shape[1::-1], borderMode=cv2.BORDER_REFLECT)


def yield_scene_then_interrupt():
    yield ANNOTATED_SCENES[2]
    raise KeyboardInterrupt


def compute_min_similarity(database_path, expected_features):
    return (TransferDatabase(database_path).features * expected_features).sum(1).min()


@pytest.fixture(scope="module")
def thumbnail(demo_frames):
    return make_thumbnail(demo_frames[0].image)


@pytest.fixture
def database_path(tmp_path):
    return tmp_path / "database"


@pytest.fixture(scope="module")
def deep_database_path(tmp_path_factory):
    """A database of ANNOTATED_SCENES with the default feature. Tests only read it."""
    path = tmp_path_factory.mktemp("transfer") / "database"
    add_images(path, ANNOTATED_SCENES, None)
    return path


@pytest.fixture(scope="module")
def deep_features(deep_database_path):
    return TransferDatabase(deep_database_path).features


@pytest.fixture
def format_1_path(tmp_path):
    return Path(shutil.copy(TEST_DATA_DIRECTORY / "database-1.sqlite", tmp_path))


@pytest.fixture
def stale_database_path(deep_database_path, database_path):
    """A database whose features are from another network."""
    shutil.copy(deep_database_path, database_path)
    with closing(sqlite3.connect(database_path)) as connection, connection:
        connection.executescript("UPDATE settings SET model = 'another'; UPDATE images SET feature = zeroblob(64)")
    return database_path


def test_orientation_maps_match_the_reference(thumbnail):
    grey = thumbnail[..., 1].copy()
    gradient_y, gradient_x = (2 * gradient[1:-1, 1:-1] for gradient in np.gradient(grey.astype(float)))
    bin_offsets = (np.arctan2(gradient_y, gradient_x)[..., None] / (2 * np.pi) * 8 - np.arange(8) + 4) % 8 - 4
    expected = np.hypot(gradient_y, gradient_x)[..., None] * (1 - np.abs(bin_offsets)).clip(0)
    np.testing.assert_allclose(compute_orientation_maps(grey, 2 * np.pi)[1:-1, 1:-1], expected, rtol=0, atol=1e-2)


@pytest.mark.parametrize(("shift_x", "shift_y", "scale"), [(0, 0, 1), (-25, 15, 1), (-8, -8, 1.15)])
@pytest.mark.parametrize("grid_size", [32, 64])
def test_sift_flow_recovers_a_known_warp_under_different_lighting(thumbnail, shift_x, shift_y, scale, grid_size):
    source = cv2.cvtColor(thumbnail, cv2.COLOR_BGR2GRAY)
    target = warp_image(source, shift_x, shift_y, scale) // 2 + 60
    flow = compute_sift_flow(
        build_pyramid(compute_dense_sift(source, grid_size)), build_pyramid(compute_dense_sift(target, grid_size))
    )
    positions = np.dstack(np.indices((grid_size, grid_size))[::-1])
    expected = (scale - 1) * positions + np.array([shift_x, shift_y]) * grid_size / THUMBNAIL_SIDE_PX
    interior = slice(grid_size // 4, -grid_size // 4)
    assert np.abs(flow - expected)[interior, interior].mean() < grid_size / 40


@given(st.integers(0, 1000))
def test_belief_propagation_minimises_the_energy_of_two_samples(seed):
    """The costs are separable in u and v, so the graph's loop has no effect and the result is exact."""
    rng = np.random.default_rng(seed)
    costs = (rng.uniform(0, 3000, (1, 2, 3, 1)) + rng.uniform(0, 3000, (1, 2, 1, 3))).astype(np.float32)
    initial_flow = rng.integers(-3, 4, (1, 2, 2))

    def compute_energy(flow):
        labels = flow - initial_flow[0] + 1
        data_term = sum(costs[0, x, labels[x, 1], labels[x, 0]] for x in range(2))
        smoothness_term = np.minimum(SMOOTHNESS_WEIGHT * np.abs(flow[0] - flow[1]), MAX_SMOOTHNESS_COST).sum()
        return data_term + smoothness_term + DISPLACEMENT_WEIGHT * REFERENCE_SIDE_PX / 2 * np.abs(flow).sum()

    all_flows = [initial_flow[0] + np.reshape(offsets, (2, 2)) for offsets in itertools.product((-1, 0, 1), repeat=4)]
    min_energy = min(map(compute_energy, all_flows))
    assert compute_energy(propagate_beliefs(costs, initial_flow, 3)[0]) == pytest.approx(min_energy, abs=0.1)


@pytest.mark.parametrize("flow_method", ["sift", "dis"])
def test_boxes_follow_the_flow(thumbnail, flow_method):
    aligner = BoxAligner(warp_image(thumbnail, 15, -10), flow_method)
    warped_boxes = aligner.warp_boxes(thumbnail, to_boxes([0.4, 0.4, 0.25, 0.25]))
    assert iou(warped_boxes, [0.4 + 15 / THUMBNAIL_SIDE_PX, 0.4 - 10 / THUMBNAIL_SIDE_PX, 0.25, 0.25]) > 0.75


@given(st.integers(0, 1000), st.integers(0, 25))
def test_lazy_greedy_coverage_matches_exhaustive_greedy_selection(seed, box_count):
    rng = np.random.default_rng(seed)
    boxes = rng.uniform(1, 20, (box_count, 4))
    weights = rng.random(box_count)
    overlaps = iou(boxes, boxes)
    best_overlaps = np.zeros(box_count)
    expected = []
    for _ in range(min(box_count, 8)):
        row = int(((overlaps - best_overlaps).clip(0) @ weights).argmax())
        expected.append(row)
        best_overlaps = np.maximum(best_overlaps, overlaps[row])
    selected, _ = maximise_coverage(overlaps, weights, 8)
    assert selected.tolist() == expected


@pytest.mark.parametrize("feature_name", ["deep", "gist", "hog"])
@pytest.mark.parametrize("preset", ["default", "paper"])
def test_proposals_are_transferred_to_shifted_images_and_not_to_a_uniform_one(database_path, feature_name, preset):
    add_images(database_path, ANNOTATED_SCENES, feature_name)
    proposer = Proposer(load_parameters(preset, ["method=transfer", f"database={database_path}"]).proposer)
    for image, boxes in ANNOTATED_SCENES:
        proposals = proposer.update(warp_image(image, 10, 8))
        assert iou(boxes + np.array([10, 8, 0, 0]), proposals.boxes[: len(boxes) + 1]).max(1).min() > 0.6
        assert (np.diff(proposals.scores) <= 0).all()
    assert len(proposer.update(np.full((240, 320, 3), 128, np.uint8))) == 0


def test_image_is_stored_only_once(database_path):
    assert add_images(database_path, ANNOTATED_SCENES[:1], "hog") == (1, 1)
    assert add_images(database_path, ANNOTATED_SCENES[:2], None) == (2, 2)


def test_interrupted_creation_leaves_no_file(database_path):
    with pytest.raises(KeyboardInterrupt):
        add_images(database_path, yield_scene_then_interrupt(), None)
    assert not database_path.exists()


def test_interrupted_update_is_rolled_back(database_path):
    add_images(database_path, ANNOTATED_SCENES[:2], "hog")
    with pytest.raises(KeyboardInterrupt):
        add_images(database_path, yield_scene_then_interrupt(), None)
    assert len(TransferDatabase(database_path).boxes) == 2


def test_update_with_another_feature_is_rejected(database_path):
    add_images(database_path, ANNOTATED_SCENES[:1], "hog")
    with pytest.raises(InputError, match="holds hog features"):
        add_images(database_path, ANNOTATED_SCENES, "deep")


def test_format_1_is_readable(format_1_path, deep_features):
    assert compute_min_similarity(format_1_path, deep_features) > 0.98


def test_update_of_format_1_preserves_its_images(format_1_path):
    before = TransferDatabase(format_1_path)
    image, boxes = ANNOTATED_SCENES[0]
    assert add_images(format_1_path, [(warp_image(image, 30, 0), boxes)], None) == (1, 4)
    after = TransferDatabase(format_1_path)
    assert (after.features[:3] == before.features).all()
    assert [boxes.tolist() for boxes in after.boxes[:3]] == [boxes.tolist() for boxes in before.boxes]


def test_reader_recomputes_stale_features_without_writing(stale_database_path, deep_features, caplog):
    content = stale_database_path.read_bytes()
    assert compute_min_similarity(stale_database_path, deep_features) > 0.97
    assert "another network" in caplog.text
    assert stale_database_path.read_bytes() == content


def test_update_without_images_is_rejected_and_writes_nothing(stale_database_path):
    content = stale_database_path.read_bytes()
    with pytest.raises(InputError, match="no readable image"):
        add_images(stale_database_path, [], None)
    assert stale_database_path.read_bytes() == content


def test_update_saves_recomputed_features(stale_database_path, deep_features, caplog):
    add_images(stale_database_path, ANNOTATED_SCENES[2:], None)
    caplog.clear()
    assert compute_min_similarity(stale_database_path, deep_features) > 0.97
    assert not caplog.text
