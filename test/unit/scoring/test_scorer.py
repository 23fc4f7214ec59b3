"""The SVM and its files, and the rule by which the scorer ends tracks."""

import numpy as np
import pytest
from sklearn.svm import SVC

from kod_proposals.errors import InputError
from kod_proposals.parameters import ScorerParameters
from kod_proposals.scoring.scorer import Scorer
from kod_proposals.scoring.svm import Svm
from kod_proposals.tracking.tracks import FEATURES, REGION_FEATURE_NAMES, Tracks
from kod_proposals.training.svm.fit import Samples, fit_svm

# Values of the first feature, which alone determines a sample's label.
POSITIVE_VALUE = 7
NEGATIVE_VALUE = -3


@pytest.fixture(scope="module")
def samples():
    features = np.random.default_rng(0).normal(2, 3, (400, len(FEATURES))).astype(np.float32)
    return Samples(features, features[:, 0] > np.median(features[:, 0]), np.arange(400) // 20)


@pytest.fixture(scope="module")
def model_path(samples, tmp_path_factory):
    path = tmp_path_factory.mktemp("svm") / "svm.npz"
    svm, validation_score = fit_svm(samples, REGION_FEATURE_NAMES)
    assert validation_score > 0.95
    svm.save(path)
    return path


@pytest.fixture
def scorer(model_path):
    return Scorer(ScorerParameters(str(model_path), patience=0.25))


def make_tracks(boxes, features, proposed):
    return Tracks(np.arange(len(boxes)), boxes, None, features, None, np.array(proposed))


def test_decisions_match_scikit_learn(samples):
    svm, _ = fit_svm(samples, FEATURES, parameter_grid={"C": [3], "gamma": [0.07]})
    standardised = (samples.features - samples.features.mean(0)) / samples.features.std(0)
    expected = SVC(C=3, gamma=0.07).fit(standardised, samples.is_object).decision_function(standardised)
    assert np.allclose(svm.compute_decisions(samples.features), expected, atol=0.02)


def test_consecutive_negatives_end_a_track_unless_a_proposal_or_a_positive_intervenes(scorer):
    """Track 0 is always positive and 1 always negative. Track 2 has one proposal, and 3 has one positive decision."""
    ended_ids = []
    for frame_number in range(6):
        features = np.full((4, len(FEATURES)), 2, np.float32)
        features[:, 0] = NEGATIVE_VALUE
        features[0, 0] = POSITIVE_VALUE
        if frame_number == 1:
            features[3, 0] = POSITIVE_VALUE
        tracks = make_tracks(np.full((4, 4), frame_number), features, [False, False, frame_number == 2, False])
        verdicts = scorer.update(tracks, frame_number / 10)
        assert verdicts.scores[0] > 0.9 > 0.1 > verdicts.scores[1]
        ended_ids.append(tracks.ids[verdicts.ended].tolist())
    assert ended_ids == [[], [], [], [1], [1], [1, 3]]


def test_time_in_a_static_scene_ends_no_track(scorer):
    tracks = make_tracks(np.ones((1, 4)), np.full((1, len(FEATURES)), NEGATIVE_VALUE, np.float32), [False])
    results = [scorer.update(tracks, frame_number / 10) for frame_number in range(20)]
    assert results[-1].scores < 0.5
    assert not any(verdicts.ended for verdicts in results)


@pytest.mark.parametrize(("name", "expected_features"), [("paper", REGION_FEATURE_NAMES), ("learned", FEATURES)])
def test_built_in_model_uses_its_features(name, expected_features):
    assert tuple(Svm.load(name).names) == expected_features


def test_load_rejects_a_file_of_another_type():
    with pytest.raises(InputError, match="not an SVM"):
        Svm.load(__file__)


def test_load_rejects_pickled_arrays(tmp_path):
    np.savez(tmp_path / "pickle.npz", format=1, names=np.array([print], object))
    with pytest.raises(InputError, match="not an SVM"):
        Svm.load(str(tmp_path / "pickle.npz"))


def test_load_rejects_a_newer_format(tmp_path):
    np.savez(tmp_path / "newer.npz", format=2)
    with pytest.raises(InputError, match="format 2"):
        Svm.load(str(tmp_path / "newer.npz"))


def test_fit_rejects_too_few_samples(samples):
    with pytest.raises(InputError, match="too few"):
        fit_svm(samples[:30], REGION_FEATURE_NAMES)
