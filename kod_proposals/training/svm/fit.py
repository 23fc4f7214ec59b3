"""Fits an SVM: a grid search with grouped cross-validation, then Platt scaling on held-out decisions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_predict
from sklearn.svm import SVC

from kod_proposals.core.array_types import BoolArray, FloatArray, IntArray
from kod_proposals.core.struct_of_arrays import StructOfArrays
from kod_proposals.errors import InputError
from kod_proposals.scoring.svm import Svm
from kod_proposals.tracking.tracks import FEATURES

MAX_SAMPLES_PER_CLASS = 1500  # Scoring time grows with the number of support vectors.
FOLD_COUNT = 3
TRACK_PARAMETER_GRID: dict[str, list[float]] = {"C": [0.3, 3, 30], "gamma": [0.003, 0.015, 0.07]}


@dataclass
class Samples(StructOfArrays):
    """N labelled feature vectors."""

    features: FloatArray  # (N, feature count).
    is_object: BoolArray
    groups: IntArray  # Cross-validation never separates the samples of one group.


class FittedSvm(NamedTuple):
    """An SVM, and its cross-validated area under the ROC curve."""

    svm: Svm
    roc_area: float


def fit_svm(
    samples: Samples,
    feature_names: Sequence[str],
    column_names: Sequence[str] = FEATURES,
    parameter_grid: dict[str, list[float]] = TRACK_PARAMETER_GRID,
    is_balanced: bool = True,
) -> FittedSvm:
    """Fit an RBF SVM to the `feature_names` among the samples' `column_names`.

    If `is_balanced`, its probabilities assume that both classes are equally common, and otherwise that they are as
    common as in `samples`.
    """
    class_rows = [np.flatnonzero(samples.is_object == is_object) for is_object in (False, True)]
    group_count = min(len(np.unique(samples.groups[rows])) for rows in class_rows)
    if group_count <= FOLD_COUNT:
        raise InputError(
            f"too few examples: objects are tracked in {group_count} stills or intervals of video, "
            f"and the minimum is {FOLD_COUNT + 1}"
        )
    random = np.random.default_rng(0)
    max_count = min(MAX_SAMPLES_PER_CLASS, *map(len, class_rows)) if is_balanced else MAX_SAMPLES_PER_CLASS
    drawn_rows = [random.permutation(rows)[:max_count] for rows in class_rows]
    negative_weight, positive_weight = (
        len(rows) / len(drawn) for rows, drawn in zip(class_rows, drawn_rows, strict=True)
    )
    samples = samples[np.concatenate(drawn_rows)]
    features = samples.features[:, [column_names.index(name) for name in feature_names]]
    mean = features.mean(0)
    deviation = features.std(0) + 1e-6
    standardised = (features - mean) / deviation

    folds = list(GroupKFold(FOLD_COUNT).split(standardised, samples.is_object, samples.groups))
    search = GridSearchCV(SVC(class_weight="balanced"), parameter_grid, scoring="roc_auc", cv=folds)
    classifier = search.fit(standardised, samples.is_object).best_estimator_
    decisions = cross_val_predict(classifier, standardised, samples.is_object, cv=folds, method="decision_function")
    platt = LogisticRegression().fit(decisions[:, None], samples.is_object)
    log_prior_ratio = 0 if is_balanced else np.log(positive_weight / negative_weight)
    kernel_scale = classifier.gamma**0.5  # Folded into the features, so that scoring needs no gamma.
    arrays = (
        mean,
        kernel_scale / deviation,
        classifier.support_vectors_ * kernel_scale,
        classifier.dual_coef_[0],
        classifier.intercept_,
        np.append(platt.coef_, platt.intercept_ + log_prior_ratio),
    )
    return FittedSvm(Svm(np.array(feature_names), *(array.astype(np.float32) for array in arrays)), search.best_score_)
