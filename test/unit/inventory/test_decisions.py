"""A person's decision persists until a person changes it. A recogniser's disagreement is a suggestion."""

import json
import shutil
from contextlib import closing
from pathlib import Path

import pytest
from helpers import synthetic_tracks
from helpers.paths import TEST_DATA_DIRECTORY
from helpers.synthetic_tracks import TrackSimulator, make_shelf_objects

from kod_proposals.consolidator import Consolidator
from kod_proposals.inventory.inventory import Inventory
from kod_proposals.inventory.records import NOT_AN_OBJECT, Answer
from kod_proposals.networks.model import ModelInfo, SimilarityThresholds
from kod_proposals.parameters import ConsolidatorParameters
from kod_proposals.review.app import make_app
from kod_proposals.review.editor import EditRequest, InventoryEditor

JUNK = Answer(NOT_AN_OBJECT, 0.9)
CUP = Answer("cup", 1.0)
PERSON_NAME = Answer("Ann's mug", 0.6)
# A similarity of 0.94 is enough to re-identify an object, and low enough to open a second query.
MODEL = ModelInfo(thresholds=SimilarityThresholds(unrelated=0.2, look_alike=0.95))
OVERLAPPING_OBJECTS = [((20, 20, 60, 60), 0, 0.6), ((50, 20, 60, 60), 1, 0.6)]


@pytest.fixture
def inventory(tmp_path):
    with closing(Inventory(tmp_path / "store", allow_people=True)) as opened_inventory:
        yield opened_inventory


def start_run_with_model(inventory, objects):
    parameters = ConsolidatorParameters(store=str(inventory.path), query_delay=0.5, allow_people=True)
    return TrackSimulator(Consolidator(parameters, MODEL), objects)


def observe_objects(inventory, objects):
    run = start_run_with_model(inventory, objects)
    with closing(run.consolidator):
        return list(run.observe_view(0).values())


def answer_as_recogniser(inventory, candidate_id, answer):
    inventory.answer(candidate_id, answer, inventory.fetch(candidate_id)[1].key)


def answer_open_queries(inventory, answer):
    return [inventory.answer(query.id, answer, query.view.key) for query in iter(inventory.take_query, None)]


@pytest.mark.parametrize("second_answer", [CUP, JUNK])
@pytest.mark.parametrize("is_named_by_person", [True, False])
def test_second_query_replaces_only_a_recognisers_name(inventory, monkeypatch, second_answer, is_named_by_person):
    candidate_id = observe_objects(inventory, make_shelf_objects(0, range(5)))[0]
    if is_named_by_person:
        inventory.answer(candidate_id, PERSON_NAME)
    else:
        answer_as_recogniser(inventory, candidate_id, PERSON_NAME)
    make_original_appearance = synthetic_tracks.make_appearance
    changed_appearance = synthetic_tracks.make_similar_appearance(make_original_appearance(0), 0.94)
    monkeypatch.setattr(
        synthetic_tracks, "make_appearance", lambda seed: make_original_appearance(seed) if seed else changed_appearance
    )
    run = start_run_with_model(inventory, make_shelf_objects(0, range(5)))
    with closing(run.consolidator):
        assert run.observe_view(0, 5)[0] == candidate_id

    assert candidate_id in answer_open_queries(inventory, second_answer)
    record = inventory.listed(candidate_id)
    expected = (
        (PERSON_NAME, False, second_answer) if is_named_by_person else (second_answer, second_answer == JUNK, None)
    )
    assert (record.answer, record.hidden, record.suggestion) == expected
    assert inventory.open_queries() == 0


@pytest.mark.parametrize("asks_again", [False, True])
def test_recogniser_does_not_hide_what_a_person_listed_again(inventory, asks_again):
    (candidate_id,) = observe_objects(inventory, make_shelf_objects(0, [0]))
    answer_open_queries(inventory, JUNK)
    inventory.hide([candidate_id], hidden=False)
    assert inventory.listed(candidate_id).suggestion is None
    if asks_again:
        inventory.reopen(candidate_id)
    assert answer_open_queries(inventory, JUNK) == [candidate_id]
    (record,) = inventory.ranking()
    assert (record.answer, record.suggestion) == (None, JUNK)
    answer_as_recogniser(inventory, candidate_id, CUP)
    assert inventory.listed(candidate_id).answer == CUP


def test_recogniser_does_not_list_what_a_person_hid(inventory):
    ids = observe_objects(inventory, make_shelf_objects(0, range(3)))
    inventory.hide(ids[:2])
    inventory.answer(ids[2], JUNK)
    for candidate_id, answer in zip(ids, (CUP, JUNK, CUP), strict=True):
        answer_as_recogniser(inventory, candidate_id, answer)
    inventory.reopen(ids[1])
    assert not inventory.ranking()


def test_suggestion_is_shown_until_a_person_answers(inventory, run_kod):
    (candidate_id,) = observe_objects(inventory, make_shelf_objects(0, [0]))
    inventory.answer(candidate_id, PERSON_NAME)
    answer_as_recogniser(inventory, candidate_id, Answer(PERSON_NAME.name.upper(), 1))
    assert inventory.listed(candidate_id).suggestion is None
    answer_as_recogniser(inventory, candidate_id, CUP)
    assert json.loads(run_kod("store", "list", inventory.path))["suggestion"] == {"name": "cup", "confidence": 1}
    client = make_app(inventory, inventory.path, "secret").test_client()
    for url in ("/secret/", f"/secret/objects/{candidate_id}"):
        assert "<bdi>cup</bdi>" in client.get(url).text.partition("Suggested")[2]
    inventory.answer(candidate_id, PERSON_NAME)
    assert inventory.listed(candidate_id).suggestion is None


def test_ask_again_lets_a_recogniser_name_the_object(inventory):
    (candidate_id,) = observe_objects(inventory, make_shelf_objects(0, [0]))
    inventory.answer(candidate_id, PERSON_NAME)
    inventory.reopen(candidate_id)
    answer_open_queries(inventory, CUP)
    assert inventory.listed(candidate_id).answer == CUP


def test_persons_name_survives_merge_split_and_undo(inventory):
    first_id, second_id = observe_objects(inventory, make_shelf_objects(0, range(2)))
    inventory.answer(second_id, PERSON_NAME)
    answer_as_recogniser(inventory, first_id, Answer(PERSON_NAME.name.upper(), 1))
    editor = InventoryEditor(inventory)
    editor.apply_action("merge", EditRequest([first_id, second_id]))
    assert inventory.listed(first_id).answer == PERSON_NAME
    editor.apply_action("undo", EditRequest([]))
    for candidate_id in (first_id, second_id):
        answer_as_recogniser(inventory, candidate_id, CUP)
    assert [inventory.listed(candidate_id).suggestion for candidate_id in (first_id, second_id)] == [None, CUP]
    assert inventory.listed(second_id).answer == PERSON_NAME


def test_hiding_and_listing_survive_merge_and_split(inventory):
    junk_id, listed_id, hidden_id = observe_objects(inventory, make_shelf_objects(0, range(3)))
    answer_as_recogniser(inventory, junk_id, JUNK)
    inventory.hide([listed_id, hidden_id])
    inventory.hide([listed_id], hidden=False)
    inventory.merge([listed_id, hidden_id], junk_id)
    assert [record.id for record in inventory.ranking()] == [junk_id]
    inventory.split(hidden_id)
    assert [record.id for record in inventory.ranking(hidden=True)] == [hidden_id]


def test_run_does_not_merge_a_listed_object_into_a_hidden_one(inventory):
    run = start_run_with_model(inventory, OVERLAPPING_OBJECTS)
    with closing(run.consolidator):
        junk_id, listed_id = run.observe_view(0).values()
        answer_open_queries(inventory, JUNK)
        inventory.hide([listed_id], hidden=False)
        run.consolidator.parameters = ConsolidatorParameters(copy_overlap=0.1, allow_people=True)
        run.observe_view(0, 3)
    assert [record.id for record in inventory.ranking()] == [listed_id]
    assert inventory.listed(junk_id).hidden


def test_name_of_unknown_source_in_a_released_store_is_not_replaced(tmp_path):
    store_path = Path(shutil.copy(TEST_DATA_DIRECTORY / "store-1.sqlite", tmp_path))
    with closing(Inventory(store_path)) as inventory:
        answer_as_recogniser(inventory, 101, JUNK)
        record = inventory.listed(101)
    assert (record.answer.name, record.hidden, record.suggestion) == ("mug", False, JUNK)
