"""Object identity, with the shipped network's embeddings and a moving camera."""

import shutil
from itertools import chain

import cv2
import numpy as np
import onnx
import pytest
from helpers.pipelines import make_pipeline
from helpers.shelf_scenes import (
    FRAME_RATE_HZ,
    PHOTOGRAPHS,
    make_carton_image,
    make_wall_image,
    paste_on_shelf,
    render_frames,
    run_and_match_ids,
)

from kod_proposals.core.boxes import intersection_over_area
from kod_proposals.core.paths import MODELS_DIRECTORY
from kod_proposals.geometry import Sensing
from kod_proposals.inventory.records import Answer

SLOW_PAN_POSITIONS_PX = np.linspace(0, 30, 4 * FRAME_RATE_HZ)
WHITE = (230, 230, 230)
# The cartons "b" and "d" differ only in their prints.
CARTON_IMAGES = {
    "a": make_carton_image(3),
    "b": make_carton_image(4, WHITE),
    "c": make_carton_image(5),
    "d": make_carton_image(9, WHITE),
    "e": make_carton_image(7),
    "x": make_carton_image(11, WHITE),
}


def test_identical_cartons_in_a_row_get_different_ids():
    carton_count = 23
    spacing_px = 330
    speed_px_per_frame = 50
    world = make_wall_image(spacing_px * carton_count + 700)
    boxes = [paste_on_shelf(world, make_carton_image(1), 300 + spacing_px * index) for index in range(carton_count)]
    positions = range(0, spacing_px * carton_count + 50, speed_px_per_frame)
    with make_pipeline() as pipeline:
        ids, _ = run_and_match_ids(pipeline, render_frames(lambda _: world, positions), boxes)
    assert len(set(ids) - {None}) == carton_count


@pytest.mark.parametrize("scene_duration_s", [0.4, 2])
def test_a_playing_television_is_one_object_and_its_content_is_not_listed(scene_duration_s):
    world = make_wall_image(700)
    television_box = (190, 60, 300, 190)
    screen_box_in_frame = np.array([190.0, 50, 280, 170])
    cv2.rectangle(world, television_box, (25, 25, 25), cv2.FILLED)
    cv2.rectangle(world, (310, 250, 60, 25), (25, 25, 25), cv2.FILLED)
    carton_box = paste_on_shelf(world, make_carton_image(2), 60)

    def render_world(frame_number):
        scene_index, scene_frame = divmod(frame_number, round(scene_duration_s * FRAME_RATE_HZ))
        content = cv2.resize(PHOTOGRAPHS[scene_index % 3][scene_index % 50 :, 2 * scene_frame :], (700, 400))
        for index in range(3):
            carton_image = make_carton_image(10 + 3 * scene_index + index, size=(130, 190))
            paste_on_shelf(content, carton_image, 40 + 210 * index + 4 * scene_frame)
        world[70:240, 200:480] = cv2.resize(content, (280, 170), interpolation=cv2.INTER_AREA)
        return world

    frames = render_frames(render_world, np.linspace(0, 20, 30 * FRAME_RATE_HZ))
    with make_pipeline() as pipeline:
        ids, events = run_and_match_ids(pipeline, frames, [carton_box, television_box])
        listed_boxes = [pipeline.consolidator.fetch(record.id)[1].box for record in pipeline.consolidator.ranking()]
    assert None not in ids
    assert len([event for event in events if event.crop and event.frame > 10 * FRAME_RATE_HZ]) <= 1
    small_boxes = [box for box in listed_boxes if box[2] < 200]
    assert not [box for box in small_boxes if intersection_over_area(np.array([box]), screen_box_in_frame[None]) > 0.9]


def make_shelf_scene(carton_names):
    """Return a world image with the named cartons from left to right, and their boxes."""
    world = make_wall_image(700)
    boxes = [paste_on_shelf(world, CARTON_IMAGES[name], 40 + 118 * index) for index, name in enumerate(carton_names)]
    return world, boxes


@pytest.fixture(scope="module")
def template_store_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("named_cartons") / "store"
    world, boxes = make_shelf_scene("abcde")
    with make_pipeline(f"store={path}") as pipeline:
        ids, _ = run_and_match_ids(pipeline, render_frames(lambda _: world, SLOW_PAN_POSITIONS_PX), boxes)
        for candidate_id, name in zip(ids, "abcde", strict=True):
            pipeline.consolidator.answer(candidate_id, Answer(name, 0.9))
    return path


@pytest.fixture
def store_path(template_store_path, tmp_path):
    """A store with the cartons "a" to "e", each under its name."""
    return shutil.copy(template_store_path, tmp_path)


def revisit_shelf(store_path, carton_names, *overrides):
    """Return the names that the store gives the cartons, with "?" for none, and the indices of those with events."""
    world, boxes = make_shelf_scene(carton_names)
    frames = render_frames(lambda _: world, SLOW_PAN_POSITIONS_PX[::-1], seed=1)
    with make_pipeline(f"store={store_path}", *overrides) as pipeline:
        ids, events = run_and_match_ids(pipeline, frames, boxes)
        answers = [pipeline.consolidator.fetch(candidate_id)[0].answer for candidate_id in ids]
    names = "".join(answer.name if answer else "?" for answer in answers)
    return names, {ids.index(event.id) for event in events if event.id in ids}


def test_an_unchanged_scene_keeps_its_names_and_causes_no_query(store_path):
    assert revisit_shelf(store_path, "abcde") == ("abcde", set())


def test_names_follow_two_objects_that_swap_positions(store_path):
    assert revisit_shelf(store_path, "adcbe") == ("adcbe", set())


def test_an_object_that_replaces_a_named_one_causes_a_query(store_path):
    _, queried_indices = revisit_shelf(store_path, "axcde")
    assert queried_indices == {1}


def test_names_survive_a_change_of_the_embedding_network(store_path, tmp_path):
    network = onnx.load(MODELS_DIRECTORY / "proposer.onnx")
    appearance_node = next(node for node in network.graph.node if "appearance" in node.output)
    appearance_node.output[0] = "released"
    network.graph.node.append(onnx.helper.make_node("Neg", ["released"], ["appearance"]))
    metadata = {entry.key: entry.value for entry in network.metadata_props if entry.key != "embeddings"}
    onnx.helper.set_model_props(network, metadata)
    network_path = tmp_path / "negated.onnx"
    onnx.save(network, network_path)
    assert revisit_shelf(store_path, "abcde", f"network={network_path}") == ("abcde", set())


def test_an_object_that_two_cameras_observe_has_one_id():
    world = make_wall_image(1100)
    boxes = np.array([paste_on_shelf(world, make_carton_image(20 + index), 40 + 115 * index) for index in range(8)])
    left_frames = render_frames(lambda _: world, SLOW_PAN_POSITIONS_PX, 0, Sensing(camera="left"))
    right_frames = render_frames(lambda _: world, SLOW_PAN_POSITIONS_PX + 240, 240, Sensing(camera="right"))
    interleaved_frames = chain.from_iterable(zip(left_frames, right_frames, strict=True))
    with make_pipeline() as pipeline:
        ids, events = run_and_match_ids(pipeline, interleaved_frames, boxes[:7])
        cameras = [set(pipeline.consolidator.inventory.sightings(candidate_id)) for candidate_id in ids]
    assert cameras == [{"left"}] * 2 + [{"left", "right"}] * 4 + [{"right"}]
    assert sorted(event.id for event in events if event.event == "new" and event.id in ids) == sorted(set(ids))
    assert len(set(ids)) == 7
