"""The files of version 0.1.0 still open, and current outputs keep all its keys and columns. Fields may be added.

No test depends on the ids, counts or scores that the shipped networks produce.
"""

import csv
import json
import runpy
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from helpers.paths import TEST_DATA_DIRECTORY
from mcap.reader import make_reader

from kod_proposals.cli.main import kod
from kod_proposals.inventory.inventory import Inventory
from kod_proposals.scoring.svm import Svm
from kod_proposals.tracking.tracks import FEATURES

RELEASE_DIRECTORY = TEST_DATA_DIRECTORY / "release-0.1.0"
STORE_NAME = "store-2.sqlite"
EVENT_KINDS = {"new", "better_view", "merged", "retired", "appeared", "moved", "gone"}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """Each test runs in a copy of the released files."""
    monkeypatch.chdir(shutil.copytree(RELEASE_DIRECTORY, tmp_path / "release"))


def invoke_kod(command_line):
    """Run `kod` in this process, and return its standard output."""
    result = CliRunner().invoke(kod, command_line.split(), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def parse_json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def read_data(path):
    """Return the content of a JSON, JSON Lines or CSV file."""
    path = Path(path)
    text = path.read_text("utf-8-sig")
    if path.suffix == ".csv":
        return list(csv.DictReader(text.splitlines()))
    return parse_json_lines(text) if path.suffix == ".jsonl" else json.loads(text)


def read_released_data(name):
    return read_data(RELEASE_DIRECTORY / name)


def query_released_file(name, statement):
    uri = f"{(RELEASE_DIRECTORY / name).as_uri()}?immutable=1"
    with closing(sqlite3.connect(uri, uri=True)) as connection:
        return connection.execute(statement).fetchall()


def assert_contains_values(actual, expected, key_path=""):
    """Assert that `actual` equals `expected`, apart from additional keys at any depth."""
    if isinstance(expected, dict):
        assert actual.keys() >= expected.keys(), key_path
        for key, value in expected.items():
            assert_contains_values(actual[key], value, f"{key_path}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), key_path
        for index, value in enumerate(expected):
            assert_contains_values(actual[index], value, f"{key_path}[{index}]")
    else:
        assert actual == expected, key_path


def collect_key_paths(value, prefix=""):
    """Return the dotted paths of all keys in a JSON value. The items of a list share its path."""
    key_paths = set()
    if isinstance(value, dict):
        for key, child in value.items():
            key_paths.add(f"{prefix}.{key}")
            key_paths |= collect_key_paths(child, f"{prefix}.{key}")
    elif isinstance(value, list):
        for child in value:
            key_paths |= collect_key_paths(child, prefix)
    return key_paths


def assert_contains_keys(actual, expected):
    assert not collect_key_paths(expected) - collect_key_paths(actual)


def assert_keeps_column_order(path, released_name):
    expected_columns = list(read_released_data(released_name)[0])
    assert list(read_data(path)[0])[: len(expected_columns)] == expected_columns


@pytest.mark.parametrize(
    ("arguments", "expected_name"),
    [("list", "list"), ("list --hidden", "list-hidden"), ("runs", "runs"), ("changes", "changes")],
)
def test_the_store_commands_print_the_released_values(arguments, expected_name):
    actual = parse_json_lines(invoke_kod(f"store {arguments} {STORE_NAME}"))
    assert_contains_values(actual, read_released_data(f"stdout/store-{expected_name}.jsonl"))


def test_store_show_prints_the_released_views_and_answers():
    for expected in read_released_data("stdout/store-show.jsonl"):
        assert_contains_values(json.loads(invoke_kod(f"store show {STORE_NAME} {expected['id']}")), expected)


def test_store_where_prints_the_released_location_and_a_goal():
    (actual,) = parse_json_lines(invoke_kod(f"store where {STORE_NAME} coffee"))
    (expected,) = read_released_data("stdout/store-where.jsonl")
    assert_contains_keys(actual, expected)
    assert_contains_values(actual["location"], expected["location"])


@pytest.mark.parametrize("read_only", [True, False])
def test_the_store_keeps_its_crops_merges_and_queries(read_only):
    expected_views = query_released_file(STORE_NAME, "SELECT candidate, key, jpeg FROM views")
    expected_merges = dict(query_released_file(STORE_NAME, "SELECT id, heir FROM heirs"))
    candidate_ids = {candidate_id for candidate_id, _, _ in expected_views}
    statement = "SELECT id FROM queries JOIN candidates ON id = candidate WHERE NOT hidden"
    with closing(Inventory(Path(STORE_NAME), read_only)) as inventory:
        actual_views = {
            (candidate_id, view.key, view.jpeg)
            for candidate_id in candidate_ids
            for view in inventory.views(candidate_id, -1)
        }
        assert actual_views == set(expected_views)
        assert {merged_id: inventory.listed(merged_id).id for merged_id in expected_merges} == expected_merges
        assert inventory.open_queries() == len(query_released_file(STORE_NAME, statement))


def test_store_export_writes_the_released_output_directory():
    invoke_kod(f"store export {STORE_NAME} -o current")
    for name in ("candidates.json", "tracks.csv", "events.jsonl", "changes.json", "paths.json"):
        assert_contains_values(read_data(f"current/{name}"), read_released_data(f"store-export/{name}"), name)
    assert_keeps_column_order("current/tracks.csv", "store-export/tracks.csv")
    assert {event["event"] for event in read_data("current/events.jsonl")} >= EVENT_KINDS
    for released_path in Path("store-export").rglob("*"):
        assert Path("current", released_path.relative_to("store-export")).exists()


def test_a_run_adds_to_the_released_store_and_keeps_its_names():
    invoke_kod("demo scene --day 2 --seconds 0.3")
    invoke_kod(f"run scene -o current --store {STORE_NAME} --set max_tracks=8")
    assert len(parse_json_lines(invoke_kod(f"store runs {STORE_NAME}"))) == 3
    for expected in read_released_data("stdout/store-show.jsonl"):
        if expected["name"]:
            assert json.loads(invoke_kod(f"store show {STORE_NAME} {expected['id']}"))["name"] == expected["name"]


def test_a_run_replaces_the_released_output_directory_and_writes_all_its_keys():
    invoke_kod("demo scene --day 2 --seconds 1.2")
    invoke_kod("run scene -o run --store new.store --set max_tracks=8 --set query_score=0")
    for name in ("candidates.json", "tracks.csv", "events.jsonl", "changes.json", "paths.json"):
        assert_contains_keys(read_data(f"run/{name}"), read_released_data(f"run/{name}"))
    assert read_data("run/candidates.json")["input"] == str(Path("scene").resolve())


def test_the_csv_export_replaces_the_released_one_with_the_same_values():
    invoke_kod(f"export {STORE_NAME} --csv objects.csv")
    assert_contains_values(read_data("objects.csv"), read_released_data("objects.csv"))
    assert_keeps_column_order("objects.csv", "objects.csv")


def test_the_coco_export_replaces_the_released_one_with_the_same_images_and_keys():
    invoke_kod(f"export {STORE_NAME} --coco coco --min-score 0.8")
    actual = read_data("coco/annotations/instances_default.json")
    expected = read_released_data("coco/annotations/instances_default.json")
    assert_contains_keys(actual, expected)
    assert_contains_values(actual["images"], expected["images"])
    assert_contains_values(actual["categories"], expected["categories"])
    for image in expected["images"]:
        path = Path("coco/images/default", image["file_name"])
        assert path.read_bytes() == (RELEASE_DIRECTORY / path).read_bytes()


def summarise_mcap(path):
    """Return the message type of each topic, and the JSON records on /kod/object."""
    message_types = {}
    records = []
    with path.open("rb") as file:
        for schema, channel, message in make_reader(file).iter_messages():
            message_types[channel.topic] = schema.name
            if channel.topic == "/kod/object":
                # The string follows the CDR header and its own length, and ends with a null byte.
                records.append(json.loads(message.data[8:].rstrip(b"\0")))
    return {"message_types": message_types, "records": records}


def test_the_mcap_export_replaces_the_released_one_with_the_same_topics_and_objects():
    invoke_kod(f"export {STORE_NAME} --mcap objects.mcap --min-score 0.8")
    assert_contains_values(summarise_mcap(Path("objects.mcap")), summarise_mcap(RELEASE_DIRECTORY / "objects.mcap"))


@pytest.mark.parametrize("directory_name", ["run", "store-export"])
def test_a_released_output_directory_can_be_exported(directory_name):
    invoke_kod(f"export {directory_name} --csv current.csv --coco current --mcap current.mcap --allow-people")
    expected_ids = [record["id"] for record in read_data(f"{directory_name}/candidates.json")["candidates"]]
    annotations = read_data("current/annotations/instances_default.json")["annotations"]
    assert [int(row["id"]) for row in read_data("current.csv")] == expected_ids
    assert [record["id"] for record in summarise_mcap(Path("current.mcap"))["records"]] == expected_ids
    assert {annotation["attributes"]["object"] for annotation in annotations} == set(expected_ids)


@pytest.mark.parametrize(
    ("arguments", "expected_name"),
    [
        ("store-export labels --earlier store-export labels", "eval-run.json"),
        ("proposals.json coco", "eval-proposals.json"),
    ],
)
def test_eval_prints_the_released_metrics_for_released_results(arguments, expected_name):
    assert_contains_values(json.loads(invoke_kod(f"eval {arguments}")), read_released_data(f"stdout/{expected_name}"))


def test_eval_reads_all_images_of_the_released_database_and_prints_the_released_keys():
    # A peer restricts the evaluation to the images that it covers. One of the keys holds the database's image count.
    Path("peer.json").write_text(json.dumps(read_data("proposals.json")[:1]))
    actual = json.loads(invoke_kod("eval database-2.sqlite coco --peer peer.json"))
    assert_contains_keys(actual, read_released_data("stdout/eval-database.json"))


def test_index_adds_to_the_released_database_and_keeps_its_images():
    Path("set/images").mkdir(parents=True)
    Path("set/labels").mkdir()
    for directory_name in ("images", "labels"):
        shutil.copy("labels/000010.png", Path("set", directory_name))
    assert invoke_kod("index set -o database-2.sqlite").endswith("holds 8\n")
    statement = "SELECT digest, boxes, thumbnail FROM images"
    with closing(sqlite3.connect("database-2.sqlite")) as connection:
        assert set(connection.execute(statement)) > set(query_released_file("database-2.sqlite", statement))


def test_propose_replaces_the_released_file_and_writes_all_its_keys():
    image_name = read_data("proposals.json")[0]["file_name"]
    invoke_kod(f"propose coco/images/default/{image_name} -o proposals.json -n 3")
    assert_contains_keys(read_data("proposals.json"), read_released_data("proposals.json"))


def test_the_released_svm_gives_the_released_probabilities():
    expected = read_data("svm-scores.json")
    features = np.zeros((len(expected["features"]), len(FEATURES)))
    features[:, [FEATURES.index(name) for name in expected["feature_names"]]] = expected["features"]
    svm = Svm.load("svm.npz")
    assert svm.to_probabilities(svm.compute_decisions(features)) == pytest.approx(expected["probabilities"], abs=1e-4)


def test_a_saved_svm_has_the_released_arrays():
    Svm.load("svm.npz").save(Path("current.npz"))
    with np.load("current.npz") as actual, np.load("svm.npz") as expected:
        for key in expected:
            assert np.array_equal(actual[key], expected[key]), key


def test_the_released_pipeline_example_runs_unchanged(capsys):
    invoke_kod("demo out/workshop.mp4 --seconds 1.2")
    runpy.run_path("examples/pipeline.py.txt")
    first_words = [line.split()[0] for line in capsys.readouterr().out.splitlines()]
    assert "new" in first_words
    assert first_words[-1].isdecimal()


def test_the_released_inventory_example_runs_unchanged():
    Path("out").mkdir()
    store_path = Path(STORE_NAME).rename("out/home.store")
    runpy.run_path("examples/inventory.py.txt")
    with closing(Inventory(store_path)) as inventory:
        assert inventory.open_queries() == 0
        assert any(record.answer and record.answer.name.endswith(" bytes") for record in inventory.ranking())
