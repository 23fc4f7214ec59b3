"""Merge, split, hide and forget, through a second connection while a run uses the store.

Tests that do not read pixels set `allow_people`, because the person detector would take most of their time.
"""

import json
from contextlib import closing

import numpy as np
import pytest
from helpers.redaction import compute_distance_from_grey
from helpers.synthetic_tracks import make_shelf_objects, make_shelf_row, start_run

from kod_proposals.errors import InputError
from kod_proposals.inventory.inventory import Inventory
from kod_proposals.inventory.records import NOT_AN_OBJECT, Answer
from kod_proposals.inventory.storage.store import Store
from kod_proposals.masks import DEFAULT_MASK, to_region
from kod_proposals.parameters import ConsolidatorParameters

# The first two objects overlap.
OVERLAPPING_OBJECTS = [((20, 20, 60, 60), 0, 0.6), ((50, 20, 60, 60), 1, 0.6), *make_shelf_objects(0, range(2, 6))[1:]]


@pytest.fixture
def store_path(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def inventory(store_path):
    """The second connection, through which a person makes corrections."""
    with closing(Inventory(store_path)) as opened_inventory:
        yield opened_inventory


def observe_with_merge_votes(run):
    """Observe the first view with a `copy_overlap` so low that overlapping objects count as duplicates."""
    run.consolidator.parameters = ConsolidatorParameters(copy_overlap=0.1, allow_people=True)
    return run.observe_view(0, 3)


def restart_run(run, store_path):
    run.consolidator.close()
    return start_run(store_path, run.objects, allow_people=True)


def read_view_keys(inventory, candidate_id):
    return [view.key for view in inventory.views(candidate_id)]


def test_a_merge_reaches_the_current_run_and_persists_in_the_next(store_path, inventory):
    run = start_run(
        store_path, make_shelf_objects(0, range(4)) + make_shelf_objects(1000, range(4, 8)), allow_people=True
    )
    target_id = run.observe_view(0)[0]
    source_id = run.observe_view(1000)[4]
    inventory.answer(source_id, Answer("can", 0.7))
    assert inventory.merge([source_id], target_id) == target_id
    assert run.observe_view(1000, 0.5)[4] == target_id
    assert [(event.id, event.into) for event in run.events if event.into] == [(source_id, target_id)]

    run = restart_run(run, store_path)
    assert run.observe_view(1000)[4] == run.observe_view(0)[0] == target_id
    record = inventory.listed(source_id)
    assert (record.id, record.answer) == (target_id, ("can", 0.7))
    assert inventory.open_queries() == 6
    assert not run.events


def test_objects_with_different_names_are_never_merged(store_path, inventory):
    run = start_run(store_path, OVERLAPPING_OBJECTS, allow_people=True)
    ids = run.observe_view(0)
    inventory.answer(ids[0], Answer("mouse", 1))
    inventory.answer(ids[1], Answer("pad", 1))
    assert observe_with_merge_votes(run) == ids
    with pytest.raises(InputError, match="'pad' and 'mouse'"):
        inventory.merge([ids[1]], ids[0])
    assert len(inventory.ranking()) == 5


def test_a_split_restores_the_id_and_the_name_and_no_vote_undoes_it(store_path, inventory):
    run = start_run(store_path, OVERLAPPING_OBJECTS, allow_people=True)
    ids = run.observe_view(0)
    inventory.answer(ids[1], Answer("pad", 1))
    observe_with_merge_votes(run)
    assert inventory.listed(ids[1]).id == ids[0]

    assert inventory.split(ids[1]) == ids[1]
    assert inventory.listed(ids[0]).answer is None
    assert inventory.listed(ids[1]).answer == ("pad", 1)
    assert ids[0] in {query.id for query in iter(inventory.take_query, None)}

    run.consolidator.parameters = ConsolidatorParameters(allow_people=True)
    assert run.observe_view(0) == ids == observe_with_merge_votes(run)
    run = restart_run(run, store_path)
    assert run.observe_view(0) == ids == observe_with_merge_votes(run)


def test_a_subset_of_the_views_can_be_split_into_a_new_object(store_path, inventory):
    run = start_run(store_path, make_shelf_objects(0, range(3)))
    candidate_id = run.observe_view(0)[0]
    run = restart_run(run, store_path)
    run.observe_view(0)
    run.consolidator.ranking()  # Flushes the second view to the store.
    first_key, second_key = read_view_keys(inventory, candidate_id)
    invalid_splits = [([first_key, second_key], "a view for each"), ([999], "no view 999"), ([], "name the views")]
    for view_keys, expected_message in invalid_splits:
        with pytest.raises(InputError, match=expected_message):
            inventory.split(candidate_id, view_keys)

    run.objects += make_shelf_objects(1000, range(5, 8))
    run.observe_view(1000, 0.2)  # The run allocates the next ids to these objects, and has not stored them yet.
    new_id = inventory.split(candidate_id, [second_key])
    assert read_view_keys(inventory, candidate_id) == [first_key]
    assert read_view_keys(inventory, new_id) == [second_key]
    assert new_id not in run.observe_view(1000).values()
    assert len(run.consolidator.ranking(all_runs=True)) == 7


@pytest.mark.parametrize("is_hidden_by_answer", [False, True])
def test_a_hidden_object_stays_unlisted_until_it_is_unhidden(store_path, inventory, is_hidden_by_answer):
    run = start_run(store_path, make_shelf_objects(0, range(4)), allow_people=True)
    ids = run.observe_view(0)
    if is_hidden_by_answer:
        inventory.answer(ids[2], Answer(NOT_AN_OBJECT, 1))
    else:
        inventory.hide([ids[2]])
    assert run.observe_view(0, 0.5) == ids | {2: None}

    run = restart_run(run, store_path)
    assert run.observe_view(0, zoom=1.2) == ids | {2: None}
    assert not run.events
    assert ids[2] not in [record.id for record in run.consolidator.ranking(all_runs=True)]
    assert [record.id for record in inventory.ranking(hidden=True)] == [ids[2]]
    assert inventory.open_queries() == 3

    inventory.hide([ids[2]], hidden=False)
    assert run.observe_view(0, 0.5) == ids
    assert inventory.open_queries() == 4


def test_forget_redacts_the_object_in_the_crop_of_its_support(store_path, inventory):
    objects = [((20, 20, 200, 150), 0, 0.7), ((90, 70, 40, 40), 1, 0.6), ((240, 30, 40, 40), 2, 0.6)]
    run = start_run(store_path, objects)
    table_id, mug_id, _ = run.observe_view(0).values()
    inventory.forget([mug_id])
    del run.objects[1]
    run.observe_empty_view()
    run.consolidator.close()

    (view,) = inventory.views(table_id)
    x, y = view.crop_box[:2]
    mug_pixels = view.decode_pixels()[70 - y : 110 - y, 90 - x : 130 - x]
    mug_mask = to_region(DEFAULT_MASK, np.array([0.0, 0, 40, 40]), (0, 0, 40, 40)) > 0
    assert compute_distance_from_grey(mug_pixels)[mug_mask].max() < 6
    assert view.decode_pixels()[:40].std() > 3
    assert mug_id not in [event.id for event in inventory.events()]
    assert mug_id not in [record.id for record in inventory.ranking()]


def test_forgetting_a_retired_object_erases_its_place_recognition_thumbnail(store_path, inventory):
    run = start_run(store_path, make_shelf_row(4, 500), max_candidates=10)
    for shelf_index in range(4):
        run.observe_view(500 * shelf_index, 1)
    inventory.forget(run.get_event_ids("retired")[:1])
    run.consolidator.close()
    with closing(Store(store_path)) as store:
        assert sorted(row["picture"].any() for row in store.read_places().values()) == [False, True, True, True]


def test_forget_removes_the_crops_of_an_aborted_export(store_path, inventory, tmp_path):
    run = start_run(store_path, make_shelf_objects(0, range(3)))
    ids = run.observe_view(0)
    crop_directory = tmp_path / "out/.partial-x/crops"
    crop_directory.mkdir(parents=True)
    with pytest.raises(SystemExit), inventory.open_export_snapshot(crop_directory.parent):
        (crop_directory / "id1-view1.jpg").write_bytes(inventory.fetch(ids[0])[1].jpeg)
        raise SystemExit
    inventory.forget([ids[0]])
    assert not list((tmp_path / "out").iterdir())


def test_the_store_commands_work_during_a_run(store_path, run_kod):
    run = start_run(store_path, make_shelf_objects(0, range(4)), allow_people=True)
    ids = run.observe_view(0)
    assert run_kod("store", "merge", store_path, ids[0], ids[1]) == f"{ids[0]}\n"
    assert len(json.loads(run_kod("store", "show", store_path, ids[1]))["views"]) == 2
    assert run_kod("store", "split", store_path, ids[1]) == f"{ids[1]}\n"
    run_kod("store", "hide", store_path, ids[3])
    assert run.observe_view(0) == ids | {3: None}
    assert json.loads(run_kod("store", "list", store_path, "--hidden"))["id"] == ids[3]
    assert json.loads(run_kod("store", "runs", store_path))["number"] == 1
