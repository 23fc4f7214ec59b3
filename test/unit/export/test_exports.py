"""The exports, read back by independent libraries, and their handling of existing files and of signals."""

import csv
import json
import shutil
import signal
import subprocess
import sys
import zipfile
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from helpers.paths import REPOSITORY_ROOT
from mcap.reader import make_reader
from mcap_ros2.decoder import DecoderFactory
from PIL import Image
from pycocotools.coco import COCO

from kod_proposals.cli.export import export
from kod_proposals.core.atomic_write import write_atomically
from kod_proposals.datasets.annotated import read_annotated_images
from kod_proposals.errors import InputError
from kod_proposals.inventory.inventory import Inventory
from kod_proposals.inventory.records import Answer
from kod_proposals.results.run_writer import write_run_results

NAMES = ['=SUM(1,"2")', "茶杯, blue", " @A1"]


class NamedInventory(NamedTuple):
    store_path: Path
    run_directory: Path
    candidates: list
    best_views: list


@pytest.fixture(scope="module")
def named_inventory(visits_directory, tmp_path_factory):
    """A store whose best three candidates have `NAMES`, and its results."""
    directory = tmp_path_factory.mktemp("named")
    with closing(Inventory(shutil.copy(visits_directory / "store", directory / "store"))) as inventory:
        for candidate, name in zip(inventory.ranking(), NAMES, strict=False):
            inventory.answer(candidate.id, Answer(name, 0.9))
        write_run_results(inventory, directory / "run", "run")
        candidates, best_views = zip(*inventory.catalogue(), strict=True)
        return NamedInventory(directory / "store", directory / "run", list(candidates), list(best_views))


@pytest.fixture
def store_path(named_inventory):
    return named_inventory.store_path


@pytest.fixture(params=["store_path", "run_directory"])
def source_path(request, named_inventory):
    return getattr(named_inventory, request.param)


def run_export(*arguments):
    export.main(list(map(str, arguments)), standalone_mode=False)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_coco_has_the_names_and_masks_and_is_readable_as_labels(source_path, named_inventory, tmp_path):
    run_export(source_path, "--coco", tmp_path, "--min-score", 0.3)
    run_export(source_path, "--coco", tmp_path, "--named")
    coco = COCO(tmp_path / "annotations/instances_default.json")
    assert sorted(category["name"] for category in coco.cats.values()) == sorted(NAMES)
    assert len(list((tmp_path / "images/default").iterdir())) == len(coco.imgs)
    for candidate, view in zip(named_inventory.candidates[:3], named_inventory.best_views, strict=False):
        annotation = next(entry for entry in coco.anns.values() if entry["attributes"]["object"] == candidate.id)
        assert coco.cats[annotation["category_id"]]["name"] == candidate.answer.name
        mask = coco.annToMask(annotation) > 0
        expected_mask = view.rasterise_mask() > 0
        assert (mask & expected_mask).sum() / (mask | expected_mask).sum() > 0.95
        with Image.open(tmp_path / "images/default" / coco.imgs[annotation["image_id"]]["file_name"]) as image:
            assert image.size == mask.shape[::-1]
    annotated_images, _ = read_annotated_images(tmp_path)
    assert [len(boxes) for _, boxes in annotated_images] == [1] * len(coco.imgs)


def test_the_table_has_a_row_for_each_object_and_no_formula(source_path, named_inventory, tmp_path):
    run_export(source_path, "--csv", tmp_path / "objects.csv")
    with (tmp_path / "objects.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [int(row["id"]) for row in rows] == [candidate.id for candidate in named_inventory.candidates]
    assert [row["name"] for row in rows[:4]] == ["'" + NAMES[0], NAMES[1], "'" + NAMES[2], ""]
    expected_location = named_inventory.candidates[0].location
    assert rows[0]["frame_id"] == expected_location.frame_id
    assert [float(rows[0][axis]) for axis in "xyz"] == expected_location.position


def test_the_bag_has_boxes_names_paths_and_crops(source_path, named_inventory, tmp_path):
    run_export(source_path, "--mcap", tmp_path / "objects.mcap", "--named")
    messages = {}
    with (tmp_path / "objects.mcap").open("rb") as file:
        for _, channel, _, message in make_reader(file, decoder_factories=[DecoderFactory()]).iter_decoded_messages():
            messages.setdefault(channel.topic, []).append(message)
    assert [json.loads(message.data)["name"] for message in messages["/kod/object"]] == NAMES
    expected_pixels = named_inventory.best_views[0].decode_pixels().ravel()
    assert np.array_equal(np.frombuffer(messages["/kod/crop"][0].data, np.uint8), expected_pixels)
    assert messages["/tf"][0].transforms[0].header.frame_id == "map"
    markers = messages["/kod/markers"][-1].markers
    assert {marker.header.frame_id for marker in markers} == {"map"}
    assert sum(marker.ns == "paths" for marker in markers) == 2
    candidate = next(candidate for candidate in named_inventory.candidates if not candidate.gone)
    box_marker, label_marker = (marker for marker in markers if marker.id == candidate.id and marker.ns != "paths")
    assert [getattr(box_marker.pose.position, axis) for axis in "xyz"] == candidate.location.position
    assert label_marker.text == candidate.answer.name


@pytest.mark.parametrize(
    ("option", "output", "foreign_file"),
    [
        ("--csv", "a.csv", "a.csv"),
        ("--mcap", "a.mcap", "a.mcap"),
        ("--coco", "", "annotations/instances_default.json"),
    ],
)
def test_only_the_files_of_an_earlier_export_are_replaced(store_path, tmp_path, option, output, foreign_file):
    for _ in range(2):
        run_export(store_path, option, tmp_path / "own" / output, "--named")
    (tmp_path / foreign_file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / foreign_file).write_text("id,name\n")
    with pytest.raises(InputError, match="not from an earlier run"):
        run_export(store_path, option, tmp_path / output)
    assert (tmp_path / foreign_file).read_text() == "id,name\n"


def read_files(directory):
    return {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_coco_does_not_overwrite_an_image_that_it_did_not_write(store_path, tmp_path):
    run_export(store_path, "--coco", tmp_path, "--named")
    (tmp_path / "annotations/instances_default.json").unlink()
    expected_files = read_files(tmp_path)
    with pytest.raises(InputError, match=r"jpg is not from an earlier run"):
        run_export(store_path, "--coco", tmp_path, "--named")
    assert read_files(tmp_path) == expected_files


def test_coco_keeps_an_image_that_a_user_has_added(store_path, tmp_path):
    run_export(store_path, "--coco", tmp_path, "--named")
    added_path = tmp_path / "images/default/id9999-view1.jpg"
    added_path.write_text("from another run")
    run_export(store_path, "--coco", tmp_path, "--named")
    assert added_path.read_text() == "from another run"


@pytest.mark.parametrize(
    ("option", "output", "edited_file", "old_bytes", "new_bytes"),
    [
        ("--csv", "a.csv", "a.csv", b'"crop"', b'"crop","notes"'),
        ("--mcap", "a.mcap", "a.mcap", b"\x89MCAP0", b"Notes on a file: "),
        ("--coco", "", "annotations/instances_default.json", b'"file_name": "id', b'"file_name": "../id'),
    ],
)
def test_an_edited_export_is_not_replaced(store_path, tmp_path, option, output, edited_file, old_bytes, new_bytes):
    run_export(store_path, option, tmp_path / output, "--named")
    edited_path = tmp_path / edited_file
    edited_path.write_bytes(edited_path.read_bytes().replace(old_bytes, new_bytes, 1))
    expected_files = read_files(tmp_path)
    with pytest.raises(InputError, match="move it, or write elsewhere"):
        run_export(store_path, option, tmp_path / output, "--named")
    assert read_files(tmp_path) == expected_files


def test_a_replaced_export_keeps_its_permissions(store_path, tmp_path):
    run_export(store_path, "--csv", tmp_path / "a.csv")
    (tmp_path / "a.csv").chmod(0o600)
    run_export(store_path, "--csv", tmp_path / "a.csv")
    assert (tmp_path / "a.csv").stat().st_mode & 0o777 == 0o600


# Runs `kod`, which sends itself a signal on the given call of a function.
SIGNALLING_PROGRAM = """
import itertools, os, signal, sys
from pkgutil import resolve_name
from kod_proposals.cli.main import main

owner_name, function_name, call_number, signal_number = sys.argv[1:5]
del sys.argv[1:5]
owner = resolve_name(owner_name)
function = getattr(owner, function_name)
call_counter = itertools.count(1)

def signal_and_call(*arguments, **keywords):
    if next(call_counter) == int(call_number):
        os.kill(os.getpid(), int(signal_number))
    return function(*arguments, **keywords)

setattr(owner, function_name, signal_and_call)
signal.signal(signal.SIGINT, signal.default_int_handler)
main()
"""


def run_until_signal(owner_name, function_name, call_number, signal_number, *arguments):
    values = [owner_name, function_name, call_number, int(signal_number), *arguments]
    process = subprocess.run(
        [sys.executable, "-c", SIGNALLING_PROGRAM, *map(str, values)], cwd=REPOSITORY_ROOT, timeout=300
    )
    expected_return_code = -signal_number if signal_number == signal.SIGKILL else 128 + signal_number
    assert process.returncode == expected_return_code


@pytest.mark.parametrize(
    ("option", "signal_number"), [("--coco", signal.SIGINT), ("--coco", signal.SIGKILL), ("--mcap", signal.SIGKILL)]
)
def test_a_stopped_export_leaves_only_the_earlier_export(store_path, tmp_path, option, signal_number):
    arguments = [store_path, option, tmp_path / "export", "--named"]
    run_export(*arguments)
    expected_files = read_files(tmp_path)
    run_until_signal("kod_proposals.inventory.inventory:Inventory", "views", 3, signal_number, "export", *arguments)
    assert read_files(tmp_path) == expected_files


def test_sigterm_removes_the_staged_file(store_path, tmp_path):
    arguments = ["export", store_path, "--csv", tmp_path / "a.csv"]
    run_until_signal("csv:DictWriter", "writerows", 1, signal.SIGTERM, *arguments)
    assert not list(tmp_path.iterdir())


def test_the_next_output_removes_the_staged_file_of_a_killed_export(store_path, tmp_path):
    arguments = ["export", store_path, "--csv", tmp_path / "a.csv"]
    run_until_signal("csv:DictWriter", "writerows", 1, signal.SIGKILL, *arguments)
    assert list(tmp_path.iterdir())
    run_export(store_path, "--csv", tmp_path / "b.csv")
    assert [path.name for path in tmp_path.iterdir()] == ["b.csv"]


def test_an_export_keeps_the_staged_file_of_a_running_writer_and_a_users_hidden_files(store_path, tmp_path):
    (tmp_path / ".partial-download").mkdir()
    for name in (".partial-a.csv", ".partial-download/notes"):
        (tmp_path / name).write_text("user data")
    with write_atomically(tmp_path / "other.txt", "other") as staged_path:
        staged_path.write_text("other")
        run_export(store_path, "--csv", tmp_path / "a.csv", "--coco", tmp_path, "--named")
    assert read_files(tmp_path).keys() >= {"other.txt", "a.csv", ".partial-a.csv", ".partial-download/notes"}


def test_the_next_coco_export_removes_the_images_of_an_incomplete_one(store_path, tmp_path, monkeypatch):
    def extract_and_interrupt(archive, directory):
        archive.extract(archive.namelist()[-1], directory)
        raise SystemExit

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(zipfile.ZipFile, "extractall", extract_and_interrupt)
        run_export(store_path, "--coco", tmp_path / "interrupted")
    legacy_directory = tmp_path / "interrupted/.partial-k3_x9abc"
    legacy_directory.mkdir()
    (legacy_directory / "id1-view1.jpg").write_text("left by version 0.1.0")
    for name in ("interrupted", "new"):
        run_export(store_path, "--coco", tmp_path / name, "--named")
    assert read_files(tmp_path / "interrupted") == read_files(tmp_path / "new")


def test_an_export_removes_the_staged_file_of_the_previous_version(store_path, tmp_path):
    run_export(store_path, "--mcap", tmp_path / "a.mcap", "--named")
    (tmp_path / "a.mcap").rename(tmp_path / ".partial-a.mcap")
    run_export(store_path, "--mcap", tmp_path / "a.mcap", "--named")
    assert [path.name for path in tmp_path.iterdir()] == ["a.mcap"]


def test_a_killed_video_writer_leaves_no_frames(tmp_path):
    arguments = ["demo", tmp_path / "scene.avi", "--seconds", 1]
    run_until_signal("kod_proposals.io.video_writer:VideoWriter", "write", 12, signal.SIGKILL, *arguments)
    assert not list(tmp_path.iterdir())
