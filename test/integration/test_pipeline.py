"""The four stages together, through the Python API."""

from typing import NamedTuple

import cv2
import numpy as np
import pytest

from kod_proposals.codecs.image import encode_image
from kod_proposals.core.boxes import iou
from kod_proposals.io.recording import Shot
from kod_proposals.parameters import Parameters
from kod_proposals.pipeline import Pipeline
from kod_proposals.presets import load_parameters
from kod_proposals.proposing.proposals import Proposals

EMPTY_IMAGE_FACTORIES = {
    "black": lambda generator: np.zeros((480, 640, 3)),
    "white": lambda generator: np.full((480, 640, 3), 255),
    "dark": lambda generator: generator.normal(12, 8, (480, 640, 3)).clip(0),
    "noise": lambda generator: generator.integers(256, size=(480, 640, 3)),
    "grey noise": lambda generator: generator.integers(256, size=(480, 640, 1)).repeat(3, 2),
}


class CandidateSummary(NamedTuple):
    id: int
    score: float
    track_bytes: bytes


def summarise_candidates(pipeline):
    consolidator = pipeline.consolidator
    return [
        CandidateSummary(record.id, record.score, consolidator.inventory.sightings(record.id)[""].tobytes())
        for record in consolidator.ranking()
    ]


def run_pipeline(shots, *overrides, preset="default"):
    """Return a pipeline that has processed `shots`, and its steps."""
    pipeline = Pipeline(load_parameters(preset, overrides))
    return pipeline, list(pipeline.run(shots))


@pytest.mark.parametrize(("preset", "frame_count"), [("default", 12), ("paper", 4)])
def test_the_result_does_not_depend_on_the_thread_count(demo_frames, preset, frame_count):
    serial_pipeline, _ = run_pipeline(demo_frames[:frame_count], "threads=1", preset=preset)
    parallel_pipeline, _ = run_pipeline(demo_frames[:frame_count], "threads=3", preset=preset)
    assert summarise_candidates(serial_pipeline) == summarise_candidates(parallel_pipeline) != []


def test_two_pipelines_are_independent_and_reset_keeps_only_the_id_counter(demo_frames):
    shots = demo_frames[:10]
    reference_pipeline, _ = run_pipeline(shots)
    expected = summarise_candidates(reference_pipeline)
    first = Pipeline(Parameters())
    second = Pipeline(Parameters())
    for shot in shots:
        first.update(shot)
        second.update(shot._replace(image=shot.image[::-1]))
    first.consolidator.finish()
    assert summarise_candidates(first) == expected

    max_used_id = max(summary.id for summary in summarise_candidates(second))
    second.reset()
    list(second.run(shots))
    actual = summarise_candidates(second)
    assert [summary._replace(id=0) for summary in actual] == [summary._replace(id=0) for summary in expected]
    assert min(summary.id for summary in actual) > max_used_id


@pytest.mark.parametrize("preset", ["default", "paper"])
@pytest.mark.parametrize("image_type", EMPTY_IMAGE_FACTORIES)
def test_frames_without_a_scene_give_no_objects(image_type, preset):
    generator = np.random.default_rng(0)
    make_image = EMPTY_IMAGE_FACTORIES[image_type]
    shots = (Shot(make_image(generator).astype(np.uint8), number * 10**8) for number in range(25))
    pipeline, _ = run_pipeline(shots, preset=preset)
    assert not pipeline.consolidator.ranking()


def test_a_frozen_image_adds_no_objects(demo_frames):
    _, steps = run_pipeline(Shot(demo_frames[0].image, number * 10**8) for number in range(60))
    assert len(steps[-1].visible) > 10
    max_early_id = steps[10].tracks.ids.max() + 1
    assert not [event for step in steps[30:] for event in step.events if event.id > max_early_id]


def test_boxes_and_crops_are_at_the_input_resolution_even_when_it_changes(demo_frames):
    large_shots = [shot._replace(image=cv2.resize(shot.image, (1920, 1440))) for shot in demo_frames[:8]]
    pipeline, large_steps = run_pipeline(large_shots)
    _, small_steps = run_pipeline(demo_frames[:8])
    assert np.median(iou(small_steps[-1].visible.boxes * 3, large_steps[-1].visible.boxes).max(1)) > 0.8
    top_ids = {record.id for record in pipeline.consolidator.ranking()[:10]}
    assert all(pipeline.consolidator.fetch(candidate_id)[1].crop_box[2] > 40 for candidate_id in top_ids)
    list(pipeline.run(shot._replace(image=shot.image[:301, :203]) for shot in demo_frames[8:14]))
    assert top_ids <= {record.id for record in pipeline.consolidator.ranking()}


def test_nothing_is_tracked_under_the_ignore_mask(demo_frames, tmp_path):
    mask = np.zeros((50, 100), np.uint8)
    mask[:, 50:] = 255
    mask_path = tmp_path / "body.png"
    mask_path.write_bytes(encode_image(mask, ".png"))
    _, steps = run_pipeline(demo_frames[:6], f"ignore_mask={mask_path}")
    boxes = steps[-1].tracks.boxes
    assert len(boxes) > 2
    assert (boxes[:, 0] + boxes[:, 2] / 2 < 325).all()


def test_seeds_start_tracks_where_the_proposer_finds_nothing(demo_frames):
    pipeline = Pipeline(Parameters())
    floor_boxes = [(60, 420, 50, 40)]
    pipeline.tracker.seed(0, Proposals.from_boxes(floor_boxes, [0.9]))
    assert iou(floor_boxes, pipeline.update(demo_frames[0]).tracks.boxes).max() > 0.85


def test_revisiting_a_scene_adds_few_candidates(demo_frames):
    pipeline = Pipeline(Parameters())
    images = [shot.image for shot in demo_frames[::3]] * 2 + [np.zeros_like(demo_frames[0].image)] * 9
    candidate_counts = []
    for visit_index in range(3):
        first_number = visit_index * len(images)
        list(pipeline.run(Shot(image, number * 4 * 10**8) for number, image in enumerate(images, first_number)))
        candidate_counts.append(len(pipeline.consolidator.ranking()))
    assert candidate_counts[-1] <= 1.25 * candidate_counts[0]


def test_tracks_end_immediately_on_a_textureless_wall(demo_frames):
    pipeline = Pipeline(Parameters())
    generator = np.random.default_rng(0)
    wall_images = [generator.normal(128, 3, demo_frames[0].image.shape).astype(np.uint8) for _ in range(3)]
    images = [shot.image for shot in demo_frames[:20]] + wall_images
    visible_counts = [
        len(pipeline.update(Shot(image, number * 10**9 // 30)).visible) for number, image in enumerate(images)
    ]
    assert visible_counts[19] > 10
    assert visible_counts[20:] == [0, 0, 0]


def test_run_yields_every_event_including_those_of_finish(demo_frames):
    pipeline, steps = run_pipeline(demo_frames[:20])
    event_ids = [event.id for step in steps for event in step.events]
    assert len(steps) == 20
    assert event_ids == [event.id for event in pipeline.consolidator.inventory.events()] != []
    assert not pipeline.consolidator.finish()
