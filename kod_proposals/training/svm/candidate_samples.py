"""Collects the samples of the SVM that scores candidates, from labelled videos."""

import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from kod_proposals.consolidator import Consolidator
from kod_proposals.datasets.image_labels import ImageLabels
from kod_proposals.evaluation.sequence_metrics import SequenceEvaluation
from kod_proposals.inventory.ranking import CANDIDATE_FEATURES
from kod_proposals.parameters import Parameters
from kod_proposals.results.run_reader import read_run_results
from kod_proposals.results.run_writer import write_run_results
from kod_proposals.training.svm.fit import FittedSvm, Samples, fit_svm

# There are few objects, so the kernel is wide: a more confident proposal then never lowers a score.
RANKER_PARAMETER_GRID = {"C": [1.0, 3.0], "gamma": [0.002]}
# A box's shape is left out, because it depends more on the room than on whether the region is an object.
RANKER_FEATURE_NAMES = [name for name in CANDIDATE_FEATURES if name not in ("width", "height", "aspect")]


def list_all_candidates(parameters: Parameters) -> Parameters:
    """Return parameters with which the candidates that the current ranker would drop become samples too."""
    return replace(parameters, consolidator=replace(parameters.consolidator, list_score=0.0, store=""))


def collect_candidate_samples(
    consolidator: Consolidator, steps: Iterable[object], key_frame_labels: dict[int, ImageLabels], group: int
) -> Samples:
    """Run the `steps` that feed `consolidator`. Of an object's candidates, the one with most hits is the positive."""
    for _ in steps:
        pass
    candidate_ids, features = consolidator.compute_candidate_features()
    with tempfile.TemporaryDirectory() as directory:
        write_run_results(consolidator.inventory, Path(directory), "")
        evaluation = SequenceEvaluation(read_run_results(Path(directory)), key_frame_labels)
    rows = zip(evaluation.matched_objects, evaluation.match_counts, evaluation.run.candidates, strict=True)
    hits = sorted((counts[name], name, candidate["id"]) for name, counts, candidate in rows if name)
    best_id_by_object = {name: candidate_id for _, name, candidate_id in hits}
    is_object = np.isin(candidate_ids, list(best_id_by_object.values()))
    return Samples(features, is_object, np.full(len(candidate_ids), group))


def fit_ranker(samples_per_video: Sequence[Samples]) -> FittedSvm:
    """Fit the ranker. Its probabilities are calibrated on the videos that each fold leaves out."""
    samples = Samples.concatenate(samples_per_video)
    return fit_svm(samples, RANKER_FEATURE_NAMES, CANDIDATE_FEATURES, RANKER_PARAMETER_GRID, is_balanced=False)
