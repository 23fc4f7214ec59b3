"""Locations and changes in a synthetic room, where a camera drives past cartons at a distance of 1.5 m."""

import json
import shutil
from collections import Counter
from contextlib import closing
from pathlib import Path

import cv2
import numpy as np
import pytest
from helpers.pipelines import make_pipeline
from helpers.pose_messages import make_transform
from helpers.shelf_scenes import FRAME_HEIGHT_PX, FRAME_RATE_HZ, FRAME_WIDTH_PX, make_carton_image, make_wall_image
from hypothesis import given
from hypothesis import strategies as st

from kod_proposals.geometry import CameraModel, CameraPose, Sensing
from kod_proposals.inventory.inventory import Inventory
from kod_proposals.inventory.mapping.position_estimation import MeasurementBuffer
from kod_proposals.inventory.records import Answer
from kod_proposals.inventory.storage import map_tables
from kod_proposals.inventory.storage.store import Store
from kod_proposals.io.recording import Shot
from kod_proposals.observation.measurements import BearingRangeMeasurements
from kod_proposals.results.run_writer import write_run_results

FOCAL_LENGTH_PX = 500
CARTON_DEPTH_M = 1.5
WALL_DEPTH_M = 2.2
FRAME_SIZE_PX = (FRAME_WIDTH_PX, FRAME_HEIGHT_PX)
CAMERA_MATRIX = np.array([[FOCAL_LENGTH_PX, 0, 319.5], [0, FOCAL_LENGTH_PX, 179.5], [0, 0, 1]])
CAMERA_MODEL = CameraModel(FRAME_SIZE_PX[::-1], CAMERA_MATRIX, np.zeros(5))
# The camera faces forwards, 0.1 m ahead of the base and 1 m above it.
BASE_FROM_CAMERA = np.array([[0, 0, 1, 0.1], [-1, 0, 0, 0], [0, -1, 0, 1], [0, 0, 0, 1.0]])
WALL_IMAGE = make_wall_image(1800)
CARTON_SEEDS = {-0.6: 3, -0.2: 4, 0.2: 5, 0.6: 9, 1.4: 7, 1.8: 8}  # The image seed of each carton, by its x in metres.
ROBOT_POSITIONS_M = np.linspace(0, 1.2, 5 * FRAME_RATE_HZ)


def get_true_position(carton_x):
    return np.array([carton_x, CARTON_DEPTH_M + 0.1, 1 - 0.06])


def render_view(carton_seeds, robot_x):
    """Return the colour image and the depth in metres."""
    wall_shift = np.array([[1, 0, -400 - robot_x * FOCAL_LENGTH_PX / WALL_DEPTH_M], [0, 1, -20]])
    image = cv2.warpAffine(WALL_IMAGE, wall_shift, FRAME_SIZE_PX)
    depth = np.full(FRAME_SIZE_PX[::-1], WALL_DEPTH_M, np.float32)
    carton_depth = np.full((120, 80), CARTON_DEPTH_M, np.float32)
    for carton_x, seed in carton_seeds.items():
        shift = np.array([[1, 0, 280 + (carton_x - robot_x) * FOCAL_LENGTH_PX / CARTON_DEPTH_M], [0, 1, 140]])
        for canvas, patch in ((image, make_carton_image(seed)), (depth, carton_depth)):
            cv2.warpAffine(patch, shift, FRAME_SIZE_PX, canvas, cv2.INTER_NEAREST, cv2.BORDER_TRANSPARENT)
    return image, depth


def render_drive(
    carton_seeds, positions=ROBOT_POSITIONS_M, has_depth=True, frame_id="map", get_pose_error=lambda _: np.eye(4)
):
    """Yield the input frames of a robot that faces along y and moves along x.

    `get_pose_error` takes the frame number, and returns the (4, 4) transform that is applied to the true pose.
    """
    for frame_number, robot_x in enumerate(positions):
        image, depth = render_view(carton_seeds, robot_x)
        base_pose = get_pose_error(frame_number) @ make_transform(robot_x, yaw=np.pi / 2)
        pose = CameraPose(frame_id, base_pose @ BASE_FROM_CAMERA, frame_id == "map", base_pose)
        sensing = Sensing("camera", CAMERA_MODEL, depth if has_depth else None, pose)
        yield Shot(image, frame_number * 10**9 // FRAME_RATE_HZ, sensing=sensing)


def run_pipeline(shots, store_path="", output_directory=None):
    """Return the ranking and the events of a run."""
    with make_pipeline(f"store={store_path}") as pipeline:
        events = [event for step in pipeline.run(shots) for event in step.events]
        if output_directory:
            write_run_results(pipeline.consolidator.inventory, output_directory, "")
        return pipeline.consolidator.ranking(), events


def find_carton(ranking, carton_x, pose_error=None):
    """Return the first record within 0.15 m of the carton's position, after the transform `pose_error`."""
    position = get_true_position(carton_x)
    if pose_error is not None:
        position = (pose_error @ (*position, 1))[:3]
    located_records = [record for record in ranking if record.location]
    return next(record for record in located_records if np.linalg.norm(record.location.position - position) < 0.15)


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    """The store and the ranking of a run past all cartons. The carton at x = 0.2 is named in the store."""
    path = tmp_path_factory.mktemp("first_run") / "store"
    ranking, _ = run_pipeline(render_drive(CARTON_SEEDS), path)
    with closing(Inventory(path)) as inventory:
        inventory.answer(find_carton(ranking, 0.2).id, Answer("Müsli box", 0.9))
    return path, ranking


@pytest.fixture(scope="module")
def ids(first_run):
    """The candidate id of each carton, by its x."""
    _, ranking = first_run
    return {carton_x: find_carton(ranking, carton_x).id for carton_x in CARTON_SEEDS}


@pytest.fixture
def store_path(first_run, tmp_path):
    """A copy of the store of `first_run`."""
    return Path(shutil.copy(first_run[0], tmp_path))


def assert_cartons_are_located(ranking, max_actual_error_m, max_reported_error_m):
    for carton_x in (-0.2, 0.2, 0.6, 1.4):
        location = find_carton(ranking, carton_x).location
        assert location.frame_id == "map"
        assert np.linalg.norm(location.position - get_true_position(carton_x)) < min(max_actual_error_m, location.error)
        assert location.error < max_reported_error_m
        assert location.size[::2] == pytest.approx([0.24, 0.36], rel=0.3)


def test_cartons_are_located_from_depth(first_run):
    _, ranking = first_run
    assert_cartons_are_located(ranking, max_actual_error_m=0.04, max_reported_error_m=0.3)


def test_cartons_are_located_by_triangulation():
    ranking, _ = run_pipeline(render_drive(CARTON_SEEDS, has_depth=False))
    assert_cartons_are_located(ranking, max_actual_error_m=0.12, max_reported_error_m=1.1)


def test_a_static_camera_without_depth_gives_no_location():
    ranking, _ = run_pipeline(render_drive(CARTON_SEEDS, [0.3] * 8, has_depth=False))
    assert len(ranking) >= 4
    assert not any(record.location for record in ranking)


@given(st.integers(0, 1000), st.booleans())
def test_a_few_outliers_do_not_move_an_estimate(seed, has_range):
    generator = np.random.default_rng(seed)
    buffer = MeasurementBuffer(1)
    slots = np.zeros(1, int)
    true_position = generator.uniform(-1, 1, 3) + np.array([0, 3, 0])
    for index, camera_x in enumerate(np.linspace(-1.5, 1.5, 40)):
        origin = (camera_x, 0, 0)
        noise_m = 0.4 if index % 9 == 4 else 0.01
        ray = true_position - origin + generator.normal(0, noise_m, 3)
        range_m = np.linalg.norm(ray)
        angular_size = 0.1 / range_m
        row = (origin, ray / range_m, range_m if has_range else np.nan, angular_size, np.full(3, angular_size), 0.5)
        buffer.add_measurements(slots, BearingRangeMeasurements(*(np.array([value]) for value in row)))
    estimate = buffer.estimate_positions(slots)
    assert np.linalg.norm(estimate.positions - true_position) < min(0.15, estimate.errors[0])


def summarise_change(change):
    """Return the type, the id, and the rounded x before and after, of an entry of changes.json."""
    from_x, to_x = (round(change[key][0], 1) if change[key] else None for key in ("from", "to"))
    return change["change"], change["id"], from_x, to_x


def test_a_later_run_reports_every_change_in_its_field_of_view_once(store_path, ids, tmp_path):
    output_directory = tmp_path / "out"
    changed_seeds = {-0.6: 3, -0.2: 5, 0.2: 4, 1.0: 12}
    shots = render_drive(changed_seeds, np.linspace(0, 0.3, 5 * FRAME_RATE_HZ))
    ranking, events = run_pipeline(shots, store_path, output_directory)
    changes = json.loads((output_directory / "changes.json").read_text())["changes"]
    assert set(map(summarise_change, changes)) == {
        ("moved", ids[-0.2], -0.2, 0.2),
        ("moved", ids[0.2], 0.2, -0.2),
        ("gone", ids[0.6], 0.6, None),
        ("appeared", find_carton(ranking, 1.0).id, None, 1.0),
    }
    assert {(change["change"], change["id"]) for change in changes} <= {(event.event, event.id) for event in events}
    assert all((output_directory / change[key]).is_file() for change in changes for key in ("before", "after"))
    assert find_carton(ranking, -0.2).answer.name == "Müsli box"

    _, events = run_pipeline(render_drive(changed_seeds, np.linspace(0, 0.3, 3 * FRAME_RATE_HZ)), store_path)
    assert not [event for event in events if event.change]
    with closing(Inventory(store_path)) as inventory:
        assert inventory.listed(ids[0.6]).gone
        assert not inventory.listed(ids[1.8]).gone
        inventory.forget([ids[0.6]])
        assert len(inventory.changes()) == 3
    with closing(Store(store_path)) as store:
        assert not store.execute("SELECT jpeg FROM surveys WHERE jpeg NOT NULL").fetchall()


def test_where_gives_a_pose_from_which_the_robot_observed_the_object(store_path, ids, run_kod):
    result = json.loads(run_kod("store", "where", store_path, "MÜSLI"))
    assert result["id"] == ids[0.2]
    assert result["last_seen"] > result["first_seen"]
    assert result["location"]["position"] == pytest.approx(get_true_position(0.2), abs=0.04)
    x, y, z = result["goal"]["position"]
    assert 0 <= x <= 1.05
    assert (y, z, result["goal"]["yaw"]) == pytest.approx((0, 0, np.pi / 2), abs=1e-3)


def test_where_rejects_an_unknown_name(store_path, run_kod):
    assert "no object is called" in run_kod("store", "where", store_path, "spoon", expect_error=True)


def test_odometry_is_never_compared_with_an_earlier_run(store_path, ids):
    pose_error = make_transform(0.4)
    shots = render_drive(CARTON_SEEDS, frame_id="odom", get_pose_error=lambda _: pose_error)
    ranking, events = run_pipeline(shots, store_path)
    assert not [event for event in events if event.change]
    assert find_carton(ranking, 0.2, pose_error).id == ids[0.2]
    assert ranking[0].location.frame_id == "odom"
    with closing(Inventory(store_path)) as inventory:
        assert find_carton(inventory.ranking(), 0.2).id == ids[0.2]


def test_a_replaced_map_is_detected_and_causes_no_change(store_path, ids, caplog):
    pose_error = make_transform(5, -2, yaw=1)
    ranking, events = run_pipeline(render_drive(CARTON_SEEDS, get_pose_error=lambda _: pose_error), store_path)
    assert {carton_x: find_carton(ranking, carton_x, pose_error).id for carton_x in CARTON_SEEDS} == ids
    assert not [event for event in events if event.change]
    assert "reset-map" in caplog.text


def read_map(store_path):
    """Return the objects' locations and goals by id, and the keys of the depth key frames."""
    with closing(Inventory(store_path)) as inventory:
        matches = [inventory.where(record.id)[0] for record in inventory.ranking()]
    with closing(Store(store_path)) as store:
        key_frame_keys = store.execute("SELECT key FROM surveys").fetchall()
    return {match.listed.id: (match.listed.location, match.goal) for match in matches if match.goal}, key_frame_keys


@pytest.mark.parametrize(("frame_id", "offset_m"), [("map", 0.7), ("other_map", 0)])
def test_misaligned_run_changes_no_stored_location(store_path, frame_id, offset_m):
    expected_locations, expected_key_frame_keys = read_map(store_path)
    shots = []
    for shot in render_drive(CARTON_SEEDS, get_pose_error=lambda _: make_transform(offset_m)):
        pose = shot.sensing.pose._replace(frame_id=frame_id)
        shots.append(shot._replace(sensing=shot.sensing._replace(pose=pose)))
    run_pipeline(shots, store_path)
    locations, key_frame_keys = read_map(store_path)
    assert key_frame_keys == expected_key_frame_keys
    with closing(Inventory(store_path)) as inventory:
        unmerged_ids = [object_id for object_id in expected_locations if inventory.listed(object_id).id == object_id]
    assert len(unmerged_ids) >= len(CARTON_SEEDS)
    assert all(locations[object_id] == expected_locations[object_id] for object_id in unmerged_ids)


def count_key_frame_images_by_run(store_path):
    with closing(Store(store_path)) as store:
        viewpoints = map_tables.read_key_frame_viewpoints(store)
        return Counter(run for key, run, _ in viewpoints if map_tables.read_key_frame_image(store, key) is not None)


@pytest.fixture(scope="module")
def two_rooms(first_run, ids, tmp_path_factory):
    """A store whose second run observed another room 20 m away, and the id of an object in each room."""
    path = shutil.copy(first_run[0], tmp_path_factory.mktemp("two_rooms"))
    offset = make_transform(20)
    ranking, _ = run_pipeline(render_drive({0.3: 12}, ROBOT_POSITIONS_M[:10], get_pose_error=lambda _: offset), path)
    return path, ids[-0.6], find_carton(ranking, 0.3, offset).id


@pytest.mark.parametrize("correction", ["none", "merge", "merge_and_split", "merge_by_earlier_release"])
def test_forget_erases_the_key_frame_images_of_all_merged_locations(two_rooms, tmp_path, correction):
    template_path, first_id, second_id = two_rooms
    store_path = Path(shutil.copy(template_path, tmp_path))
    counts = count_key_frame_images_by_run(store_path)
    assert counts[1] and counts[2]
    with closing(Inventory(store_path)) as inventory:
        if correction != "none":
            inventory.merge([second_id], first_id)
        if correction == "merge_and_split":
            inventory.split(first_id, [inventory.views(first_id)[0].key])
        if correction == "merge_by_earlier_release":
            with closing(Store(store_path)) as store, store.open_write_transaction():
                store.execute("DELETE FROM locations WHERE lasting IS NULL")
        inventory.forget([first_id])
    remaining_counts = count_key_frame_images_by_run(store_path)
    assert remaining_counts[1] < counts[1]
    assert remaining_counts[2] == (counts[2] if correction == "none" else 0)


def test_exact_name_ranks_first_even_if_the_object_is_gone(store_path, ids):
    with closing(Store(store_path)) as store, store.open_write_transaction():
        store.execute("UPDATE locations SET gone = 1 WHERE candidate IN (?, ?)", ids[0.6], ids[1.4])
    with closing(Inventory(store_path)) as inventory:
        for carton_x, name in {-0.6: "cupboard", -0.2: "paper cup", 0.6: "Cup", 1.4: "tea cup"}.items():
            inventory.answer(ids[carton_x], Answer(name, 1))
        assert [match.listed.id for match in inventory.where("cup")] == [ids[0.6], ids[-0.2], ids[1.4]]
        assert inventory.ranking(name="cup")[0].id == ids[0.6]


def test_reset_map_lets_the_next_run_store_its_locations(store_path, ids, run_kod):
    with make_pipeline(f"store={store_path}"):
        assert "in use by another run" in run_kod("store", "reset-map", store_path, expect_error=True)
    run_kod("store", "reset-map", store_path)
    pose_error = make_transform(5, -2, yaw=1)
    run_pipeline(render_drive(CARTON_SEEDS, ROBOT_POSITIONS_M[:10], get_pose_error=lambda _: pose_error), store_path)
    with closing(Inventory(store_path)) as inventory:
        assert find_carton(inventory.ranking(), 0.2, pose_error).id == ids[0.2]


def test_a_relocalisation_keeps_the_ids():
    round_trip = np.concatenate([ROBOT_POSITIONS_M, ROBOT_POSITIONS_M[::-1]])
    shots = render_drive(
        CARTON_SEEDS, round_trip, get_pose_error=lambda number: make_transform(0.8 if number > 20 else 0)
    )
    _, events = run_pipeline(shots)
    assert not [event.id for event in events if event.event == "new" and event.frame > 36 and event.score > 0.5]
