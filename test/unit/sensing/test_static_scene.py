"""Static scene detection, and its effect on the key frame interval."""

import numpy as np
import pytest
from helpers.synthetic_images import IMAGE_SIZE_PX, draw_ellipses, make_background

from kod_proposals.sensing.frames import IDLE_KEY_INTERVAL_S, Framer

SCENE = draw_ellipses(make_background(*IMAGE_SIZE_PX), [(60, 60, 60, 40), (200, 120, 40, 70)])


def make_noisy_frames(images, key_interval_s=0.2):
    """Return frames at 10 Hz, with sensor noise and with flicker in horizontal bands."""
    rng = np.random.default_rng(0)
    framer = Framer(key_interval_s)
    frames = []
    for number, image in enumerate(images):
        row_gains = 1 + 0.05 * np.sin(number * 2.1) + 0.02 * np.sin(np.arange(len(image)) / 25 + number)
        noisy_image = image * row_gains[:, None, None] + 6 * rng.standard_normal(image.shape, np.float32)
        frames.append(framer.update(noisy_image.clip(0, 255).astype(np.uint8), number * 10**8))
    return frames


@pytest.fixture(scope="module")
def static_frames():
    return make_noisy_frames([SCENE] * 70)


def test_noise_and_flicker_are_not_a_change(static_frames):
    assert all(frame.is_static for frame in static_frames[1:])


def test_key_interval_increases_in_a_static_scene(static_frames):
    key_times_s = [frame.time_s for frame in static_frames if frame.is_key_frame]
    assert np.diff(key_times_s)[[0, -1]] == pytest.approx([0.2, IDLE_KEY_INTERVAL_S])


def test_small_low_contrast_object_triggers_a_key_frame_immediately():
    changed_scene = SCENE.copy()
    changed_scene[100:116, 150:166] += 25
    frames = make_noisy_frames([SCENE] * 33 + [changed_scene] * 5)
    assert [frame.is_key_frame for frame in frames[31:]] == [False, False, True, False, True, False, True]


def test_slow_drift_accumulates_to_a_change():
    frames = make_noisy_frames([np.roll(SCENE, number // 4, axis=1) for number in range(40)])
    assert sum(not frame.is_static for frame in frames) >= 5


def test_switching_a_light_on_is_a_change():
    frames = make_noisy_frames([SCENE // 3] * 2 + [SCENE] * 2)
    assert [frame.is_static for frame in frames] == [False, True, False, True]


def test_zero_key_interval_makes_every_frame_a_key_frame():
    assert all(frame.is_key_frame for frame in make_noisy_frames([SCENE] * 25, key_interval_s=0))
