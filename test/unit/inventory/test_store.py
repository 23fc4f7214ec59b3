"""The store's durability, validation and migration, and re-identification across runs."""

import json
import os
import random
import resource
import shutil
import signal
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import pytest
from helpers.paths import TEST_DATA_DIRECTORY
from helpers.synthetic_tracks import make_shelf_row, start_run

from kod_proposals.errors import USER_FACING_ERRORS, InputError
from kod_proposals.inventory.inventory import Inventory
from kod_proposals.inventory.records import Answer
from kod_proposals.inventory.storage.store import Store
from kod_proposals.pipeline import Pipeline
from kod_proposals.presets import load_parameters

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

TWO_SHELVES = make_shelf_row(2, 1000)
SHELF_SPACING_PX = 400
USER_ERROR_EXIT_CODE = 3


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    """The path of a store that contains the first of `TWO_SHELVES`, and its candidate ids by object index."""
    path = tmp_path_factory.mktemp("first_run") / "höme #1?.store"
    run = start_run(path, TWO_SHELVES)
    with closing(run.consolidator):
        return path, run.observe_view(0)


@pytest.fixture
def store_path(first_run, tmp_path):
    """A copy of the store of `first_run`, with its file name and mode."""
    return Path(shutil.copy(first_run[0], tmp_path))


@pytest.fixture
def ids(first_run):
    return first_run[1]


@pytest.fixture
def format_1_path(tmp_path):
    return Path(shutil.copy(TEST_DATA_DIRECTORY / "store-1.sqlite", tmp_path))


def fork_long_run(store_path, first_seed, max_file_size=None):
    """Fork a run over 200 new shelves. Return its process id, and a pipe with the id of each event on a line."""
    read_descriptor, write_descriptor = os.pipe()
    process_id = os.fork()
    if process_id:
        os.close(write_descriptor)
        return process_id, os.fdopen(read_descriptor)

    def report_event(event):
        os.write(write_descriptor, b"%d\n" % event.id)

    try:
        if max_file_size is not None:
            resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_size, max_file_size))
        run = start_run(store_path, make_shelf_row(200, SHELF_SPACING_PX, first_seed))
        for shelf_index in range(200):
            run.observe_view(SHELF_SPACING_PX * shelf_index, 0.7, on_event=report_event)
    except USER_FACING_ERRORS:
        os._exit(USER_ERROR_EXIT_CODE)
    finally:
        os._exit(0)


def assert_crops_and_queries_exist(store_path, candidate_ids):
    with closing(Inventory(store_path)) as inventory:
        queried_ids = {query.id for query in iter(inventory.take_query, None)}
        for candidate_id in candidate_ids:
            record, view = inventory.fetch(candidate_id)
            assert view.decode_pixels().shape[1::-1] == tuple(view.crop_box[2:])
            assert record.id in queried_ids
        for candidate_id in queried_ids:
            inventory.put_off(candidate_id)


def test_every_announced_object_survives_sigkill_at_a_random_time(store_path):
    generator = random.Random(0)
    announced_ids = []
    for attempt in range(15):
        process_id, pipe = fork_long_run(store_path, 10_000 * (attempt + 1))
        with pipe:
            if attempt % 5:  # Every fifth kill does not wait for an event, so that it can hit the start-up.
                announced_ids.append(int(pipe.readline()))
            time.sleep(generator.uniform(0, 0.08))  # Varies the time of the kill. Any time must be safe.
            os.kill(process_id, signal.SIGKILL)
            os.waitpid(process_id, 0)
            announced_ids += map(int, pipe)
    assert_crops_and_queries_exist(store_path, announced_ids)
    assert len(set(announced_ids)) == len(announced_ids) >= 12


def test_a_full_disk_is_an_error_and_loses_no_announced_object(store_path, ids):
    process_id, pipe = fork_long_run(store_path, 100, max_file_size=store_path.stat().st_size + 200_000)
    with pipe:
        announced_ids = list(map(int, pipe))
    assert os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1]) == USER_ERROR_EXIT_CODE
    assert announced_ids
    assert_crops_and_queries_exist(store_path, [*ids.values(), *announced_ids])


def test_a_later_run_keeps_ids_and_names_and_announces_only_new_objects(store_path, ids, run_kod):
    run_kod("store", "name", store_path, ids[0], "<b>mug</b>", "--confidence", 0.8)
    run_kod("store", "name", store_path, ids[1], "--not-an-object")
    run = start_run(store_path, TWO_SHELVES)
    assert run.observe_view(0, zoom=1.2) == ids | {1: None}
    new_ids = run.observe_view(1000)
    assert sorted(event.id for event in run.events) == sorted(new_ids.values())
    answers = {record.id: record.answer for record in run.consolidator.ranking()}
    assert answers[ids[0]] == ("<b>mug</b>", 0.8)
    assert ids[1] not in answers
    assert answers[ids[2]] is None
    assert run.consolidator.inventory.sightings(ids[0])[""]["frame"].tolist() == list(range(20))


def test_reset_keeps_the_stored_objects(tmp_path):
    run = start_run(tmp_path / "store", TWO_SHELVES)
    ids = run.observe_view(0)
    run.consolidator.reset()
    run.frame_number = 0
    assert run.observe_view(0) == ids
    assert len(run.get_event_ids()) == 5


def test_only_the_owner_can_read_a_new_store(first_run):
    assert first_run[0].stat().st_mode & 0o777 == 0o600


def test_forget_unlists_an_exported_object_and_erases_its_bytes(store_path, ids, run_kod, tmp_path):
    output_directory = tmp_path / "out"
    run_kod("store", "export", store_path, "-o", output_directory)
    candidates = json.loads((output_directory / "candidates.json").read_text())["candidates"]
    crop_names = {candidate["id"]: candidate["crop"] for candidate in candidates}
    assert set(crop_names) == set(ids.values())
    jpeg_fragment = (output_directory / crop_names[ids[0]]).read_bytes()[-120:-60]
    assert jpeg_fragment in store_path.read_bytes()

    assert "no object 999" in run_kod("store", "forget", store_path, ids[1], 999, expect_error=True)
    run_kod("store", "forget", store_path, ids[0])
    listed_ids = {json.loads(line)["id"] for line in run_kod("store", "list", store_path).splitlines()}
    assert listed_ids == set(crop_names) - {ids[0]}
    assert not any(jpeg_fragment in path.read_bytes() for path in tmp_path.glob("*.store*"))
    with closing(Store(store_path)) as store:
        assert not any(row["picture"].any() for row in store.read_places().values())


def set_future_version(path):
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("PRAGMA user_version = 3")


def replace_with_other_database(path):
    path.unlink()
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("CREATE TABLE mine (x)")


def zero_all_but_first_pages(path):
    content = path.read_bytes()
    path.write_bytes(content[:8192].ljust(len(content), b"\0"))


@pytest.mark.parametrize(
    ("corrupt_file", "expected_message"),
    [
        (set_future_version, "newer version"),
        (replace_with_other_database, "not a store"),
        (lambda path: path.write_text("x"), "not a store"),
        (lambda path: path.write_text("my notes\n" * 50), "not a database"),
        (lambda path: path.write_bytes(path.read_bytes()[:30_000]), "malformed"),
        (zero_all_but_first_pages, "damaged|malformed"),
    ],
)
def test_an_invalid_store_is_rejected_and_not_modified(store_path, corrupt_file, expected_message):
    corrupt_file(store_path)
    expected_content = store_path.read_bytes()
    with pytest.raises(InputError, match=expected_message):
        start_run(store_path, TWO_SHELVES)
    assert store_path.read_bytes() == expected_content


def test_a_second_concurrent_run_is_rejected(store_path):
    with closing(start_run(store_path, TWO_SHELVES).consolidator), pytest.raises(InputError, match="in use"):
        start_run(store_path, TWO_SHELVES)


@pytest.mark.parametrize(
    ("name", "confidence"),
    [("", 1), ("\u3000\u200c", 1), ("two\nlines", 1), ("\x1b[2J", 1), ("mug", 1.5), ("mug", float("nan"))],
)
def test_an_invalid_answer_is_rejected(store_path, ids, name, confidence):
    with closing(start_run(store_path, TWO_SHELVES).consolidator) as consolidator, pytest.raises(InputError):
        consolidator.answer(ids[0], Answer(name, confidence))


@pytest.mark.parametrize("name", ["tasse\u00a0à café", "コーヒー\u3000カップ", "می\u200cبینم"])
def test_names_in_any_script_are_stored_and_searchable(store_path, ids, name):
    with closing(Inventory(store_path)) as inventory:
        inventory.answer(ids[0], Answer(name, 1))
        assert [record.answer.name for record in inventory.ranking(name=name.split()[-1].upper())] == [name]


def test_a_store_of_format_1_opens_with_all_its_content(format_1_path):
    with closing(sqlite3.connect(format_1_path)) as connection:
        expected_names = dict(connection.execute("SELECT id, name FROM candidates"))
        expected_views = set(connection.execute("SELECT candidate, key, jpeg FROM views"))
        expected_events = connection.execute("SELECT event, id FROM events").fetchall()
    original_content = format_1_path.read_bytes()
    for read_only in (True, False):
        with closing(Inventory(format_1_path, read_only)) as inventory:
            assert {record.id: record.answer and record.answer.name for record in inventory.ranking()} == expected_names
            actual_views = {
                (candidate_id, view.key, view.jpeg)
                for candidate_id in expected_names
                for view in inventory.views(candidate_id, -1)
            }
            assert actual_views == expected_views
            assert [(event.event, event.id) for event in inventory.events()] == expected_events
            assert inventory.open_queries() == list(expected_names.values()).count(None)
            assert [record.answer for record in inventory.answers(101)] == [("mug", 0.9)]
        assert (format_1_path.read_bytes() == original_content) == read_only


def test_a_run_reidentifies_the_objects_of_a_store_of_format_1(format_1_path):
    run = start_run(format_1_path, TWO_SHELVES)
    assert list(run.observe_view(0).values()) == [101, 102, 103, 104, 105]
    assert not run.events
    assert run.consolidator.fetch(101)[0].answer == ("mug", 0.9)


@pytest.mark.parametrize(
    ("override", "expected_message"), [("method=saliency", "embeddings"), ("max_candidates=20", "at least")]
)
def test_a_run_that_cannot_reidentify_is_rejected_before_the_migration(format_1_path, override, expected_message):
    expected_content = format_1_path.read_bytes()
    with pytest.raises(InputError, match=expected_message):
        Pipeline(load_parameters("default", [f"store={format_1_path}", override]))
    assert format_1_path.read_bytes() == expected_content


def test_objects_evicted_from_the_cache_are_reidentified_by_place_recognition(tmp_path):
    objects = make_shelf_row(70, SHELF_SPACING_PX)
    positions = range(0, 70 * SHELF_SPACING_PX, SHELF_SPACING_PX)
    earlier_run = start_run(tmp_path / "store", objects, max_candidates=300, allow_people=True)
    expected_ids = [earlier_run.observe_view(x, 0.7) for x in positions]
    earlier_run.consolidator.close()
    later_run = start_run(tmp_path / "store", objects, max_candidates=300, allow_people=True)
    assert [later_run.observe_view(x, 0.9) for x in positions] == expected_ids
    assert earlier_run.get_event_ids("retired")
    assert not later_run.get_event_ids()


def test_a_store_stops_growing_when_nothing_is_new(store_path, ids):
    file_sizes = []
    for _ in range(12):
        run = start_run(store_path, TWO_SHELVES, allow_people=True)
        run.observe_view(0, 5)
        run.consolidator.close()
        file_sizes.append(store_path.stat().st_size)
    assert file_sizes[-1] == file_sizes[6]
    with closing(Inventory(store_path)) as inventory:
        runs = inventory.runs()
        record = inventory.listed(ids[0])
    assert [run.frames for run in runs] == [{"": 20}] + [{"": 50}] * 12
    assert runs[0].started <= record.first_seen + 1 < runs[-1].started + 1 < record.last_seen
