"""Box transfer on the command line: `kod index`, and the commands that use its database."""

import json

import cv2
import pytest
from helpers.annotated_scenes import ANNOTATED_SCENES

from kod_proposals.codecs.image import encode_image
from kod_proposals.datasets.annotated import read_annotated_images
from kod_proposals.proposing.transfer.database import add_images

VOC_OBJECT_XML = "<object><bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox></object>"


@pytest.fixture
def voc_directory(tmp_path):
    """ANNOTATED_SCENES as a Pascal VOC data set."""
    directory = tmp_path / "voc"
    (directory / "Annotations").mkdir(parents=True)
    (directory / "JPEGImages").mkdir()
    for index, (image, boxes) in enumerate(ANNOTATED_SCENES):
        objects = "".join(VOC_OBJECT_XML.format(x + 1, y + 1, x + width, y + height) for x, y, width, height in boxes)
        (directory / f"Annotations/{index}.xml").write_text(f"<annotation>{objects}</annotation>")
        (directory / f"JPEGImages/{index}.jpg").write_bytes(encode_image(image, ".jpg"))
    return directory


@pytest.fixture
def database_path(tmp_path):
    return tmp_path / "database"


def test_unreadable_annotations_and_images_are_skipped_with_a_warning(voc_directory, caplog):
    (voc_directory / "Annotations/0.xml").write_text("<annotation>")
    (voc_directory / "JPEGImages/1.jpg").write_text("not an image")
    assert len(list(read_annotated_images(voc_directory)[0])) == 1
    assert "0.xml" in caplog.text
    assert "1.jpg" in caplog.text


def test_index_rejects_a_data_set_without_readable_images(run_kod, voc_directory, database_path):
    (voc_directory / "Annotations/0.xml").write_text("<annotation>")
    (voc_directory / "JPEGImages/1.jpg").write_text("not an image")
    (voc_directory / "JPEGImages/2.jpg").write_text("not an image")
    assert "nothing in" in run_kod("index", voc_directory, "-o", database_path, expect_error=True)


def test_index_rejects_an_output_file_of_another_type(run_kod, voc_directory, tmp_path):
    notes_path = tmp_path / "notes"
    notes_path.write_text("my notes, which are long enough")
    assert "cannot be used as a database" in run_kod("index", voc_directory, "-o", notes_path, expect_error=True)


def test_indexed_run_is_a_database_for_the_next_run(run_kod, demo_run_directory, demo_video, database_path, tmp_path):
    run_kod("index", demo_run_directory, "-o", database_path)
    run_kod("run", demo_video, "-o", tmp_path / "out", "--method", "transfer", "--database", database_path)
    assert len(json.loads((tmp_path / "out/candidates.json").read_text())["candidates"]) > 5


def test_transfer_method_requires_a_database(run_kod, demo_video, tmp_path):
    error = run_kod("run", demo_video, "-o", tmp_path / "out", "--method", "transfer", expect_error=True)
    assert "needs --database" in error


def test_propose_writes_a_debug_image_and_a_peer_for_the_ablation(run_kod, voc_directory, database_path, tmp_path):
    add_images(database_path, ANNOTATED_SCENES, None)
    peer_path = tmp_path / "peer.json"
    debug_image_path = tmp_path / "query.png"
    options = ["--method", "transfer", "--database", database_path, "--explain", debug_image_path]
    run_kod("propose", voc_directory, "-o", peer_path, *options)
    assert cv2.imread(str(debug_image_path)).std() > 10

    metrics = json.loads(run_kod("eval", database_path, voc_directory, "-o", tmp_path, "--peer", peer_path))
    assert {"gist, k = 15", "no flow", "DIS flow", "fixed boxes, blind", "peer"} < metrics.keys()
    assert metrics["default"]["abo@20"] > 0.9
    assert cv2.imread(str(tmp_path / "abo_over_boxes.png")).std() > 10
