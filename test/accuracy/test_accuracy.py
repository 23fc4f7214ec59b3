"""Accuracy floors on the labelled data. Lower one only with a reason in the commit message.

Rounding differs between processors, and moves a video's metrics by a few objects. The floors leave a margin for that.
"""

import json
import subprocess
import sys

import pytest

VIDEO_METRIC_NAMES = ("found@1x", "found@2x", "found", "crop_found@2x", "followed", "purity")
VIDEO_FLOORS = {
    "redkitchen": (0.65, 0.76, 0.79, 0.65, 0.64, 0.9),
    "uw-kitchen": (0.59, 0.85, 0.92, 0.77, 0.69, 0.92),
    "uw-meeting": (0.43, 0.68, 0.78, 0.62, 0.52, 0.94),
    "tum-rpy": (0.56, 0.66, 0.68, 0.45, 0.57, 0.92),
    "hololens": (0.46, 0.63, 0.81, 0.55, 0.41, 0.85),
    "lab": (0.46, 0.63, 0.69, 0.53, 0.48, 0.88),
}
PROPOSAL_METRIC_NAMES = ("recall@10", "recall@50", "recall@200")
PROPOSAL_FLOORS = {"learned": (0.45, 0.78, 0.865), "saliency": (0.07, 0.23, 0.51)}


def compute_metrics(run_kod, data_directory, input_type, result_path, labels_path):
    """Return the metrics of `kod eval`. If the data set has its own evaluation script, assert that it agrees."""
    metrics = json.loads(run_kod("eval", result_path, labels_path))
    reference_script = data_directory.parent / "judge.py"
    if reference_script.is_file():
        command = [sys.executable, "-B", reference_script, input_type, result_path, labels_path]
        expected = json.loads(subprocess.check_output(command))
        assert {name: metrics[name] for name in expected} == pytest.approx(expected, abs=0.0011)
    return metrics


def assert_meets_floors(metrics, names, floors):
    for name, floor in zip(names, floors, strict=True):
        assert metrics[name] >= floor, f"{name} is below {floor}: {metrics}"


@pytest.mark.parametrize("sequence_name", VIDEO_FLOORS)
def test_video_metrics_meet_their_floors(run_kod, labelled_data_directory, tmp_path, sequence_name):
    sequence_directory = labelled_data_directory / "sequences" / sequence_name
    run_kod("run", sequence_directory / "video.mp4", "-o", tmp_path)
    metrics = compute_metrics(run_kod, labelled_data_directory, "video", tmp_path, sequence_directory)
    assert_meets_floors(metrics, VIDEO_METRIC_NAMES, VIDEO_FLOORS[sequence_name])
    assert metrics["copies"] < (2.6 if sequence_name == "uw-meeting" else 1.8)


@pytest.mark.parametrize("method", PROPOSAL_FLOORS)
def test_proposal_recall_meets_its_floors(run_kod, labelled_data_directory, tmp_path, method):
    image_set_directory = labelled_data_directory / "images/nyu-val"
    proposals_path = tmp_path / "boxes.json"
    run_kod("propose", image_set_directory, "-o", proposals_path, "--method", method)
    metrics = compute_metrics(run_kod, labelled_data_directory, "images", proposals_path, image_set_directory)
    assert_meets_floors(metrics, PROPOSAL_METRIC_NAMES, PROPOSAL_FLOORS[method])
