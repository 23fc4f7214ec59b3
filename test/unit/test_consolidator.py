"""The consolidator's ids and events, on synthetic tracks."""

import numpy as np
import pytest
from helpers.synthetic_tracks import WALL_IMAGE, TrackSimulator, make_shelf_objects

from kod_proposals.codecs.image import decode_image
from kod_proposals.consolidator import Consolidator
from kod_proposals.inventory.records import Answer
from kod_proposals.parameters import ConsolidatorParameters
from kod_proposals.presets import load_parameters

OVERLAPPING_OBJECTS = (
    ("plate", (20, 20, 120, 100), 0.6),
    ("duplicate of plate", (24, 22, 120, 100), 0.5),
    ("apple on plate", (60, 50, 30, 30), 0.5),
    ("book", (180, 20, 100, 100), 0.6),
    ("part of book", (180, 20, 100, 40), 0.35),
    ("isolated", (180, 160, 100, 40), 0.35),
)


def make_simulator(objects, **parameter_overrides):
    return TrackSimulator(Consolidator(ConsolidatorParameters(**parameter_overrides)), objects)


def get_listed_ids(simulator):
    return [record.id for record in simulator.consolidator.ranking()]


def test_every_object_is_announced_once_with_its_own_crop():
    simulator = make_simulator(make_shelf_objects(0, range(5)))
    ids = simulator.observe_view(0, 4)
    assert sorted(simulator.get_event_ids()) == sorted(ids.values()) == sorted(get_listed_ids(simulator))
    for event in simulator.events:
        x, y, width, height = event.crop.crop_box
        expected_pixels = WALL_IMAGE[y : y + height, x : x + width].astype(float)
        pixels = decode_image(np.frombuffer(event.crop.jpeg, np.uint8), "")
        assert event.frame == 15
        assert np.abs(pixels - expected_pixels).mean() < 3
        assert event.crop.rasterise_mask().shape == (height, width)


@pytest.mark.parametrize("object_count", [1, 2, 5])
def test_objects_are_reidentified_after_minutes_out_of_view(object_count):
    objects = make_shelf_objects(100, range(object_count)) + make_shelf_objects(1000, range(10, 15))
    simulator = make_simulator(objects, places=20, allow_people=True)
    first_ids = simulator.observe_view(100)
    simulator.observe_view(1000, 130)
    assert simulator.observe_view(80) == first_ids
    assert len(simulator.get_event_ids()) == object_count + 5


@pytest.mark.parametrize("neighbour_count", [0, 4])
def test_identical_objects_at_different_locations_get_different_ids(neighbour_count):
    first_shelf = make_shelf_objects(0, [0, *range(10, 10 + neighbour_count)])
    second_shelf = make_shelf_objects(1000, [0, *range(20, 20 + neighbour_count)])
    simulator = make_simulator(first_shelf + second_shelf)
    first_ids = simulator.observe_view(0)
    simulator.observe_empty_view()
    second_ids = simulator.observe_view(1000)
    assert set(first_ids.values()).isdisjoint(second_ids.values())


def test_adjacent_identical_objects_keep_their_own_ids_on_a_second_visit():
    simulator = make_simulator(make_shelf_objects(0, [0, 0, 1, 2, 3]))
    first_ids = simulator.observe_view(0)
    simulator.observe_empty_view()
    assert simulator.observe_view(0) == first_ids
    assert len(set(first_ids.values())) == 5


def test_the_paper_preset_links_tracks_over_a_short_gap_only():
    simulator = TrackSimulator(Consolidator(load_parameters("paper").consolidator), make_shelf_objects(0, range(3)))
    first_ids = simulator.observe_view(0)
    simulator.observe_empty_view(0.4)
    assert simulator.observe_view(0) == first_ids
    simulator.observe_empty_view(2)
    assert set(first_ids.values()).isdisjoint(simulator.observe_view(0).values())


@pytest.fixture(scope="module")
def overlap_simulation():
    """The simulator after 3 s, and the candidate ids by name."""
    simulator = make_simulator([(box, seed, score) for seed, (_, box, score) in enumerate(OVERLAPPING_OBJECTS)])
    ids = simulator.observe_view(0, 3)
    return simulator, {name: ids[index] for index, (name, _, _) in enumerate(OVERLAPPING_OBJECTS)}


def test_a_duplicate_is_merged(overlap_simulation):
    simulator, _ = overlap_simulation
    assert len(get_listed_ids(simulator)) == 5


def test_an_object_on_another_is_announced(overlap_simulation):
    simulator, id_by_name = overlap_simulation
    assert id_by_name["apple on plate"] in simulator.get_event_ids()


def test_a_part_scores_less_than_an_isolated_object(overlap_simulation):
    simulator, id_by_name = overlap_simulation
    score_by_id = {record.id: record.score for record in simulator.consolidator.ranking()}
    assert score_by_id[id_by_name["part of book"]] < 0.8 * score_by_id[id_by_name["isolated"]]


def test_a_much_better_view_is_announced_unless_the_object_has_a_name():
    simulator = make_simulator(make_shelf_objects(0, range(2), 0.36))
    unnamed_id, named_id = simulator.observe_view(0).values()
    simulator.consolidator.answer(named_id, Answer("mug", 0.9))
    simulator.objects = make_shelf_objects(0, range(2), 0.95)
    simulator.observe_view(0, zoom=1.2)
    assert simulator.get_event_ids("better_view") == [unnamed_id]
    record, _ = simulator.consolidator.fetch(named_id)
    assert record.answer == ("mug", 0.9)


def test_a_late_merge_is_announced_and_keeps_the_older_id_and_the_name():
    simulator = make_simulator([((20, 20, 60, 60), 0, 0.6), ((50, 20, 60, 60), 1, 0.6)])
    older_id, newer_id = simulator.observe_view(0).values()
    simulator.consolidator.answer(newer_id, Answer("mug", 0.9))
    simulator.consolidator.parameters = ConsolidatorParameters(copy_overlap=0.1)
    simulator.observe_view(0, 3)
    assert [(event.id, event.into) for event in simulator.events if event.event == "merged"] == [(newer_id, older_id)]
    record, _ = simulator.consolidator.fetch(newer_id)
    assert (record.id, record.answer.name) == (older_id, "mug")


def test_a_low_scoring_object_is_announced_only_after_it_leaves_the_view():
    simulator = make_simulator([((20, 20, 60, 60), 0, 0.8), ((150, 20, 60, 60), 1, 0.34)])
    high_score_id, low_score_id = simulator.observe_view(0, 4, is_static=False).values()
    assert simulator.get_event_ids() == [high_score_id]
    simulator.observe_view(-1000, 2, is_static=False)
    assert simulator.get_event_ids() == [high_score_id, low_score_id]


def test_under_a_rate_limit_the_highest_scores_are_announced_first():
    objects = [(box, seed, 0.5 + 0.08 * seed) for box, seed, _ in make_shelf_objects(0, range(5))]
    simulator = make_simulator(objects, queries_per_minute=4)
    ids = simulator.observe_view(0, 20)
    assert simulator.get_event_ids() == [ids[4], ids[3]]


def test_a_full_cache_retires_candidates_but_loses_none_that_was_announced():
    shelf_positions = range(0, 3000, 500)
    objects = []
    for x in shelf_positions:
        objects += make_shelf_objects(x, range(len(objects), len(objects) + 5))
    simulator = make_simulator(objects, max_candidates=10)
    for x in shelf_positions:
        simulator.observe_view(x)
    announced_ids = simulator.get_event_ids()
    retired_ids = simulator.get_event_ids("retired")
    assert len(announced_ids) == len(set(announced_ids)) == 30
    assert retired_ids
    assert set(retired_ids) < set(announced_ids)
    assert set(get_listed_ids(simulator)) == set(announced_ids)


def test_reset_clears_the_ranking_and_does_not_reuse_ids():
    simulator = make_simulator(make_shelf_objects(0, range(5)))
    first_ids = simulator.observe_view(0)
    simulator.consolidator.reset()
    assert not simulator.consolidator.ranking()
    simulator.view_count = 0  # Repeat the track ids.
    assert min(simulator.observe_view(0).values()) > max(first_ids.values())
