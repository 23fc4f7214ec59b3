"""The metrics, on cases that were computed by hand."""

import json

import numpy as np
import pytest
from helpers.label_files import BACKGROUND_BOX, FIRST_BOX, SECOND_BOX, write_coco_labels

from kod_proposals.datasets.image_labels import ImageLabels
from kod_proposals.evaluation.proposal_metrics import compute_proposal_curves
from kod_proposals.evaluation.sequence_metrics import SequenceEvaluation
from kod_proposals.results.run_reader import RunResults


def test_proposal_curves_match_a_manual_computation():
    partial_box = [10, 20, 30, 24]  # Its IoU with FIRST_BOX is 0.6.
    curves = compute_proposal_curves(
        {"x": np.array([FIRST_BOX, SECOND_BOX]), "y": np.array([FIRST_BOX])},
        {"x": np.array([BACKGROUND_BOX, partial_box, SECOND_BOX, FIRST_BOX])},
    )
    assert curves.recall[:4] == pytest.approx([0, 1 / 3, 2 / 3, 2 / 3])
    assert curves.average_best_overlap[:4] == pytest.approx([0, 0.2, 1.6 / 3, 2 / 3])
    assert curves.precision[:4] == pytest.approx([0, 1 / 2, 2 / 3, 3 / 4])


def test_sequence_metrics_match_a_manual_computation():
    key_frame_labels = {
        frame: ImageLabels(np.array([FIRST_BOX, SECOND_BOX], float), ["a", "b"], np.ones(2, bool))
        for frame in (0, 10, 20, 30)
    }
    tracks = {
        1: {0: FIRST_BOX, 10: FIRST_BOX, 20: SECOND_BOX, 30: BACKGROUND_BOX},
        2: {30: FIRST_BOX},
        3: {5: SECOND_BOX},
        4: {0: SECOND_BOX, 10: SECOND_BOX, 20: SECOND_BOX},
    }
    view_frames = {1: 20, 2: 30, 3: 5, 4: 0}
    candidates = [
        {"id": track_id, "frame": frame, "box": tracks[track_id][frame]} for track_id, frame in view_frames.items()
    ]
    events = [{"event": "new", "id": 4, "crop": "x", "view_frame": 0, "box": SECOND_BOX, "stamp": 1.5}]
    metrics = SequenceEvaluation(RunResults(candidates, tracks, events, {0: 0.0}), key_frame_labels).compute_metrics()
    expected = {"found@1x": 0.5, "found@2x": 1, "crop_found@1x": 1, "copies": 1.5, "purity": 6 / 7, "on_target": 6 / 8}
    expected |= {"unjudged": 0.25, "followed": 5 / 8, "frame_recall": 6 / 8, "query_found@2x": 0.5, "query_delay": 1.5}
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)


def test_kod_eval_scores_and_plots_proposals(run_kod, tmp_path):
    (tmp_path / "p.json").write_text(json.dumps([{"file_name": "000004.jpg", "bbox": FIRST_BOX, "score": 1}]))
    metrics = json.loads(
        run_kod("eval", tmp_path / "p.json", write_coco_labels(tmp_path, "utf-8"), "-o", tmp_path / "plots")
    )
    assert metrics["recall@10"] == 0.5
    assert (tmp_path / "plots/precision_recall.png").stat().st_size > 5000
