"""When DINOv2 runs in a video, and how its tokens reach the frames between."""

import threading

import cv2
import numpy as np
import pytest
from helpers.synthetic_images import make_background

from kod_proposals.core.boxes import iou
from kod_proposals.core.thread_pool import submit_background_task
from kod_proposals.parameters import ProposerParameters
from kod_proposals.proposing.learned.dino_features import NO_DINO_FEATURES, DinoFeatures
from kod_proposals.proposing.learned.feature_propagation import MAX_INFERENCE_CREDIT, FeaturePropagator
from kod_proposals.proposing.proposer import Proposer

PANORAMA = make_background(4000, 480)
PIXELS = np.zeros((480, 640, 4), np.uint8)
IDENTITY_SOURCES = np.arange(1, 1201).reshape(30, 40)
FRAME_RATE_HZ = 5


def crop_panorama(x):
    return np.ascontiguousarray(PANORAMA[:, x : x + 640])


def get_sources(features):
    return features.to_network_inputs(PIXELS)["sources"][0, ..., 0]


def run_propagator(images, interval_s):
    """Return the numbers of the frames on which DINOv2 ran, and the last frame's sources."""
    inference_frames = []
    propagator = FeaturePropagator(lambda _: inference_frames.append(number), interval_s)
    for number, image in enumerate(images):
        features = propagator.update(image, number / FRAME_RATE_HZ)
    return inference_frames, get_sources(features)


def test_an_image_reads_its_own_tokens_in_order():
    assert DinoFeatures(None).to_network_inputs(PIXELS[:64, :96])["sources"].ravel().tolist() == list(range(1, 25))


def test_no_cell_has_a_token_without_features():
    assert not get_sources(NO_DINO_FEATURES).any()


def test_tokens_follow_a_pan():
    inference_frames, sources = run_propagator(map(crop_panorama, (0, 16, 32)), 1000)
    assert inference_frames == [0]
    assert (sources[:, :36] == IDENTITY_SOURCES[:, 2:38]).mean() > 0.95
    assert not sources[:, 38:].any()


def test_slow_tokens_delay_no_frame_and_are_propagated_to_the_frame_on_which_they_arrive():
    may_finish = threading.Event()
    wait_results = []

    def compute_tokens(image):
        wait_results.append(may_finish.wait(60))
        return image

    propagator = FeaturePropagator(compute_tokens, 0)
    for number in range(3):
        features = propagator.update(crop_panorama(16 * number), number / FRAME_RATE_HZ, wait=False)
        assert features.tokens is NO_DINO_FEATURES.tokens
    may_finish.set()
    submit_background_task(lambda: None).result()
    assert wait_results == [True]
    features = propagator.update(crop_panorama(48), 3 / FRAME_RATE_HZ, wait=False)
    assert (features.tokens == crop_panorama(0)).all()
    assert (get_sources(features)[:, :35] == IDENTITY_SOURCES[:, 3:38]).mean() > 0.95


def test_an_object_that_appears_does_not_get_the_tokens_of_what_it_occludes():
    occluded = cv2.rectangle(crop_panorama(0), (320, 160, 96, 96), (255, 255, 255), cv2.FILLED)
    inference_frames, sources = run_propagator([crop_panorama(0), occluded], 1000)
    assert inference_frames == [0]
    assert not sources[11:15, 21:25].any()
    assert (sources > 0).mean() > 0.9


@pytest.mark.parametrize(
    ("step_px", "interval_s", "min_count", "max_count"),
    [(0, 0, 2, 4), (80, 0, 38, 40), (80, 1, 7, 8 + MAX_INFERENCE_CREDIT)],
)
def test_dino_runs_only_on_new_views_and_within_its_rate_limit(step_px, interval_s, min_count, max_count):
    inference_frames, _ = run_propagator([crop_panorama(step_px * number) for number in range(40)], interval_s)
    assert min_count <= len(inference_frames) <= max_count


def test_a_blurred_view_is_skipped_for_a_sharp_one():
    images = [crop_panorama(x) for x in (0, 0, 0, 0, 64, 64)]
    assert run_propagator(images, 0)[0] == [0, 4]
    images[4] = cv2.GaussianBlur(images[4], (0, 0), 2)
    assert run_propagator(images, 0)[0] == [0, 5]


def propose_on_last_frame(proposer, shots):
    return [proposer.propose_in_sequence(shot.image, shot.stamp / 1e9) for shot in shots][-1]


def test_a_reset_reproduces_a_sequence(demo_frames):
    proposer = Proposer(ProposerParameters(context_interval=1000))
    expected = propose_on_last_frame(proposer, demo_frames[::6])
    proposer.reset()
    assert (propose_on_last_frame(proposer, demo_frames[::6]).boxes == expected.boxes).all()


def test_propagated_tokens_give_nearly_the_proposals_of_fresh_ones(demo_frames):
    proposer = Proposer(ProposerParameters(context_interval=1000))
    propagated = propose_on_last_frame(proposer, demo_frames[::6])
    fresh = proposer.update(demo_frames[::6][-1].image)
    assert (iou(fresh.boxes[:10], propagated.boxes[:20]).max(1) > 0.6).mean() >= 0.8
