"""`kod run` and `kod frames` as subprocesses: their outputs, errors and interruption."""

import csv
import json
import resource
import shutil
import signal
import struct
import subprocess
import zlib

import numpy as np
import pytest
from distributed import LocalCluster
from helpers.processes import KOD_COMMAND, wait_while_running
from helpers.redaction import compute_distance_from_grey
from helpers.spool_files import has_spooled_data

from kod_proposals.codecs.image import encode_image, read_image
from kod_proposals.core.boxes import iou
from kod_proposals.io.bag.writer import write_bag
from kod_proposals.io.inputs import open_input
from kod_proposals.results.run_reader import read_run_results


def read_all_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def make_oversized_png():
    """Return the header of a PNG of 30000 x 30000 pixels."""
    chunk = b"IHDR" + struct.pack(">IIBBBBB", 30000, 30000, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + struct.pack(">I", 13) + chunk + struct.pack(">I", zlib.crc32(chunk)) + b"\0\0\0\0IDAT"


@pytest.fixture
def image_directory(tmp_path, demo_frames):
    directory = tmp_path / "frames"
    directory.mkdir()
    for number, shot in enumerate(demo_frames[:8]):
        (directory / f"{number}.png").write_bytes(encode_image(shot.image, ".png"))
    return directory


@pytest.fixture
def output_directory(demo_run_directory, tmp_path):
    """A writable copy of the output of an earlier run."""
    return shutil.copytree(demo_run_directory, tmp_path / "out")


@pytest.fixture(scope="module")
def demo_results(demo_run_directory):
    return read_run_results(demo_run_directory)


@pytest.fixture(scope="module")
def demo_images(demo_video):
    return [shot.image for shot in open_input(demo_video).shots]


def test_candidates_are_sorted_by_score(demo_results):
    scores = [candidate["score"] for candidate in demo_results.candidates]
    assert len(scores) > 15
    assert scores == sorted(scores, reverse=True)


def test_a_candidates_box_is_on_its_track(demo_results):
    for candidate in demo_results.candidates:
        assert iou(candidate["box"], demo_results.tracks[candidate["id"]][candidate["frame"]]) > 0.99


def test_crops_and_masks_match_the_input_frames(demo_run_directory, demo_results, demo_images):
    redacted_count = 0
    for candidate in demo_results.candidates:
        x, y, width, height = candidate["crop_box"]
        crop = read_image(demo_run_directory / candidate["crop"]).astype(float)
        expected_crop = demo_images[candidate["frame"]][y : y + height, x : x + width]
        is_visible = compute_distance_from_grey(crop)[..., None] > 2
        assert (is_visible * np.abs(crop - expected_crop)).mean() < 8
        assert read_image(demo_run_directory / candidate["mask"]).shape == (height, width, 3)
        if is_visible.mean() < 0.9:
            redacted_count += 1
    assert redacted_count <= 0.05 * len(demo_results.candidates)  # The person detector's false positives.


def test_tracks_csv_has_one_row_for_each_frame_and_id(demo_run_directory):
    with (demo_run_directory / "tracks.csv").open() as file:
        header, *rows = csv.reader(file)
    assert header[:7] == ["frame", "id", "x", "y", "w", "h", "score"]
    assert len({tuple(row[:2]) for row in rows}) == len(rows)


def test_an_id_is_announced_once_and_event_crops_exist(demo_run_directory, demo_results):
    new_ids = [event["id"] for event in demo_results.events if event["event"] == "new"]
    assert len(set(new_ids)) == len(new_ids) > 10
    assert all((demo_run_directory / event["crop"]).is_file() for event in demo_results.events if "crop" in event)


def test_the_overlay_video_has_every_frame(demo_run_directory, demo_images):
    assert open_input(demo_run_directory / "overlay.mp4").frame_count == len(demo_images)


def test_a_bag_and_a_directory_of_the_same_pixels_give_the_same_tracks(run_kod, image_directory, demo_frames, tmp_path):
    # Depth changes the contours, so it has a separate bag.
    write_bag(tmp_path / "rgb", [shot._replace(sensing=None) for shot in demo_frames[:8]])
    write_bag(tmp_path / "rgbd", demo_frames[:8])
    stdout = run_kod("run", image_directory, tmp_path / "rgb", tmp_path / "rgbd", "-o", tmp_path / "out")
    results = {name: read_run_results(tmp_path / "out" / name) for name in ("frames", "rgb", "rgbd")}
    assert len(stdout.splitlines()) == 3
    assert results["frames"].tracks == results["rgb"].tracks != {}
    assert results["frames"].candidates[0]["position"] is None
    assert 2 < results["rgbd"].candidates[0]["position"][2] < 6


def test_a_second_run_leaves_no_stale_crop_and_deletes_no_foreign_file(run_kod, output_directory, image_directory):
    (output_directory / "crops/mine.jpg").write_text("mine")
    assert "consolidator" in run_kod("run", image_directory, "-o", output_directory, "--timing")
    references = (output_directory / "candidates.json").read_text() + (output_directory / "events.jsonl").read_text()
    assert [path.name for path in (output_directory / "crops").iterdir() if path.name not in references] == ["mine.jpg"]
    assert (output_directory / "overlay.mp4").exists()


def test_a_foreign_file_with_the_name_of_an_output_is_not_replaced(run_kod, image_directory, tmp_path):
    (tmp_path / "report.html").write_text("my thesis")
    assert "not from an earlier run" in run_kod("run", image_directory, "-o", tmp_path, expect_error=True)
    assert (tmp_path / "report.html").read_text() == "my thesis"


@pytest.mark.parametrize(
    ("file_name", "content", "expected_message"),
    [
        pytest.param("missing.mp4", None, "does not exist", id="missing"),
        pytest.param("empty.mp4", b"", "is empty", id="empty"),
        pytest.param("notes.txt", b"some words\n" * 200, "is not a video", id="text"),
        pytest.param("bad.mcap", b"junk" * 100, "cannot be read as a bag", id="corrupt_bag"),
        pytest.param("huge.png", make_oversized_png(), "at most 16384", id="oversized"),
    ],
)
def test_a_bad_input_gives_a_one_line_error_and_keeps_the_earlier_output(
    run_kod, output_directory, tmp_path, file_name, content, expected_message
):
    if content is not None:
        (tmp_path / file_name).write_bytes(content)
    expected_files = read_all_files(output_directory)
    assert expected_message in run_kod("run", tmp_path / file_name, "-o", output_directory, expect_error=True)
    assert read_all_files(output_directory) == expected_files


def test_a_full_disk_keeps_the_earlier_output(output_directory, image_directory):
    expected_files = read_all_files(output_directory)
    result = subprocess.run(
        [*KOD_COMMAND, "run", image_directory, "-o", output_directory],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000)),
    )
    assert result.returncode != 0
    assert "too large" in result.stderr
    assert read_all_files(output_directory) == expected_files


def test_sigint_writes_the_partial_result(image_directory, tmp_path):
    for number in range(8, 3000):
        (image_directory / f"{number}.png").hardlink_to(image_directory / "4.png")
    command = [*KOD_COMMAND, "run", image_directory, "-o", tmp_path / "out", "--video", tmp_path / "overlay.avi"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        wait_while_running(process, lambda: has_spooled_data(process.pid, tmp_path))
        process.send_signal(signal.SIGINT)
        assert "up to the interruption" in process.communicate()[0]
    content = json.loads((tmp_path / "out/candidates.json").read_text())
    assert process.returncode == 130
    assert content["candidates"]
    assert content["job"] is None


def test_a_batch_continues_after_a_failure_and_skips_completed_jobs(image_directory, tmp_path):
    (tmp_path / "bad.mp4").write_text("junk")
    arguments = ["run", tmp_path / "bad.mp4", image_directory, "-o", tmp_path / "out", "--set", "threads=1"]

    def run_batch():
        return subprocess.run([*KOD_COMMAND, *arguments], capture_output=True, text=True)

    result = run_batch()
    assert result.returncode == 1
    assert result.stderr == "kod: 1 of 2 inputs failed\n"
    assert "not a video" in result.stdout
    assert " candidates: " in result.stdout
    assert "already done" in run_batch().stdout
    (image_directory / "4.png").unlink()
    assert " candidates: " in run_batch().stdout


def test_a_batch_runs_on_a_dask_cluster(run_kod, image_directory, tmp_path):
    inputs = [image_directory, image_directory / "0.png"]
    with LocalCluster(n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address="127.0.0.1:0") as cluster:
        run_kod("run", *inputs, "-o", tmp_path / "out", "--dask", cluster.scheduler_address)
        assert cluster.scheduler.task_prefixes
    assert read_run_results(tmp_path / "out/frames").candidates


def test_extracted_frames_are_named_by_their_numbers_and_never_overwritten(run_kod, demo_video, tmp_path):
    run_kod("frames", demo_video, "-o", tmp_path, "--every", 25)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["000000.png", "000025.png", "000050.png"]
    assert "already holds" in run_kod("frames", demo_video, "-o", tmp_path, expect_error=True)
