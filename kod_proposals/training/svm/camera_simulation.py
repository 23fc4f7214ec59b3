"""Short videos that a simulated hand-held camera makes of labelled stills."""

from collections.abc import Iterator

import cv2
import numpy as np

from kod_proposals.core.array_types import BgrImage, Boxes, FloatArray, Matrix3
from kod_proposals.core.boxes import clip_boxes, compute_areas, warp_boxes
from kod_proposals.core.images import compute_box_scale, resize_to_working_resolution
from kod_proposals.io.recording import Shot

MIN_VISIBLE_FRACTION = 0.3
# Per second: pan and tilt in frame widths, roll in radians, the logarithm of the zoom, and two perspective terms.
CAMERA_SPEEDS = np.array([0.2, 0.15, 0.12, 0.2, 0.15, 0.15])
EXPOSURE_TIME_S = 1 / 50
MAX_BLUR_SHIFT_PX = 4
GAIN_AMPLITUDE = 0.15
NOISE_DEVIATION = 2.5  # Grey levels.


def apply_motion_blur(image: BgrImage, shift_px: FloatArray) -> BgrImage:
    """Average `image` along the (x, y) displacement `shift_px`."""
    x, y = np.rint(shift_px / 2).astype(int).tolist()
    kernel = np.zeros((2 * abs(y) + 1, 2 * abs(x) + 1), np.float32)
    cv2.line(kernel, (abs(x) - x, abs(y) - y), (abs(x) + x, abs(y) + y), (1.0,))
    return cv2.filter2D(image, -1, kernel / kernel.sum())


def simulate_clip(
    still: BgrImage, boxes: Boxes, times_s: FloatArray, random: np.random.Generator
) -> Iterator[tuple[Shot, Boxes]]:
    """Yield a frame at each time, with the objects' boxes in it. An object that is mostly outside gets an empty box."""
    image = resize_to_working_resolution(still)
    boxes = boxes * compute_box_scale(still, image)
    height, width = image.shape[:2]
    to_pixels = np.array([[width, 0, width / 2], [0, width, height / 2], [0, 0, 1]])
    # Each degree of freedom is a sum of two sinusoids.
    frequencies = random.uniform(0.8, 2.5, (2, len(CAMERA_SPEEDS)))
    phases = random.uniform(0, 2 * np.pi, frequencies.shape)
    mean_log_zoom = random.uniform(0.15, 0.55)

    def compute_homography(time_s: float) -> Matrix3:
        offsets = (CAMERA_SPEEDS / frequencies * np.sin(frequencies * time_s + phases)).sum(0) * 0.7
        x, y, roll, log_zoom, *perspective = offsets
        cos = np.exp(mean_log_zoom + log_zoom) * np.cos(roll)
        sin = np.exp(mean_log_zoom + log_zoom) * np.sin(roll)
        return to_pixels @ np.array([[cos, -sin, x], [sin, cos, y], [*perspective, 1]]) @ np.linalg.inv(to_pixels)

    noise_table = random.standard_normal((2 * height, width, 3), np.float32)
    for time_s in times_s:
        homography = compute_homography(time_s)
        view = cv2.warpPerspective(image, homography, (width, height), borderMode=cv2.BORDER_REPLICATE)
        shift_px = (compute_homography(time_s + EXPOSURE_TIME_S) - homography)[:2, 2]
        view = apply_motion_blur(view, random.exponential(2) * shift_px.clip(-MAX_BLUR_SHIFT_PX, MAX_BLUR_SHIFT_PX))
        noise = noise_table[random.integers(height) :][:height]
        gain = 1 + GAIN_AMPLITUDE * np.sin(time_s + phases[0, 0])
        view = cv2.addWeighted(view, gain, noise, NOISE_DEVIATION, 0, dtype=cv2.CV_8U)
        untruncated_boxes = warp_boxes(boxes, homography)
        visible_boxes = clip_boxes(untruncated_boxes, width, height)
        is_visible = compute_areas(visible_boxes) >= MIN_VISIBLE_FRACTION * compute_areas(untruncated_boxes)
        yield Shot(view, round(time_s * 1e9)), visible_boxes * is_visible[:, None]
