"""A query stays open until it is answered."""

import time
from contextlib import closing
from types import SimpleNamespace

from helpers.synthetic_tracks import make_shelf_objects, start_run
from hypothesis import given, settings
from hypothesis import strategies as st

from kod_proposals.inventory.inventory import Inventory
from kod_proposals.inventory.records import Answer
from kod_proposals.inventory.storage import queries
from kod_proposals.parameters import ConsolidatorParameters

MUG = Answer("mug", 0.9)


def announce_objects(store_path=""):
    """Return a run that has announced five objects, its inventory, and their ids by descending score."""
    objects = [(box, seed, 0.9 - 0.1 * seed) for box, seed, _ in make_shelf_objects(0, range(5))]
    run = start_run(store_path, objects, max_candidates=300, better_view=1.5)
    ids = list(run.observe_view(0, 0.8).values())
    return run, run.consolidator.inventory, ids


def take_all_queries(inventory):
    """Lease all available queries. Return their (candidate id, view key) pairs."""
    return [(query.id, query.view.key) for query in iter(inventory.take_query, None)]


def test_a_later_client_gets_every_query_once_by_descending_score(tmp_path):
    run, _, ids = announce_objects(tmp_path / "store")
    run.consolidator.close()
    for expected_ids in (ids, []):
        with closing(Inventory(tmp_path / "store")) as inventory:
            available_queries = iter(inventory.take_query, None)
            answered_ids = [inventory.answer(query.id, MUG, query.view.key) for query in available_queries]
        assert answered_ids == expected_ids


@settings(max_examples=15)
@given(st.lists(st.sampled_from(["answer", "release", "crash"]), max_size=20))
def test_every_object_is_answered_once_despite_client_failures(client_actions):
    _, inventory, ids = announce_objects()
    for action in client_actions + ["answer"] * 5:
        query = inventory.take_query(lease=0 if action == "crash" else 60)
        if query is None:
            continue
        assert not inventory.answers(query.id)
        if action == "answer":
            inventory.answer(query.id, MUG, query.view.key)
        elif action == "release":
            inventory.put_off(query.id)
    assert [len(inventory.answers(candidate_id)) for candidate_id in ids] == [1] * 5
    assert not inventory.open_queries()


def test_a_leased_query_is_unavailable_until_its_lease_expires(monkeypatch):
    _, inventory, ids = announce_objects()
    now_s = time.time()
    monkeypatch.setattr(queries, "time", SimpleNamespace(time=lambda: now_s))
    assert [inventory.take_query(lease_s).id for lease_s in (60, 10, 60, 60, 60)] == ids
    assert inventory.take_query() is None
    now_s += 11
    assert [query.id for query in iter(inventory.take_query, None)] == [ids[1]]


def test_a_backlog_is_leased_within_the_rate_limit():
    run, inventory, ids = announce_objects()
    run.consolidator.parameters = ConsolidatorParameters(queries_per_minute=8)
    run.observe_view(0, 0.1)
    inventory.ranking()
    assert [query.id for query in iter(inventory.take_query, None)] == ids[:2]
    assert inventory.open_queries() == 5


def test_a_late_recogniser_answer_does_not_replace_a_persons_name():
    _, inventory, _ = announce_objects()
    query = inventory.take_query()
    inventory.answer(query.id, Answer("Ann's cup", 1))
    inventory.answer(query.id, MUG, query.view.key)
    assert inventory.listed(query.id).answer.name == "Ann's cup"
    history = [(record.answer.name, record.view) for record in inventory.answers(query.id)]
    assert history == [("Ann's cup", query.view.key), ("mug", query.view.key)]


def test_an_unrecognised_object_is_queried_again_only_with_a_better_view():
    run, inventory, ids = announce_objects()
    first_queries = take_all_queries(inventory)
    for candidate_id, view_key in first_queries:
        inventory.answer(candidate_id, None, view_key)
    assert not inventory.open_queries()
    run.objects = [(box, seed, 0.99) for box, seed, _ in run.objects]
    run.observe_view(0, zoom=1.2)
    second_queries = take_all_queries(inventory)
    assert ids[-1] in dict(second_queries)
    assert set(second_queries).isdisjoint(first_queries)
