"""The learned proposer on the six rooms' key frames: unchanged, degraded, and after site adaptation."""

import cv2
import numpy as np
from common import ROOM_NAMES, BenchmarkContext, print_row, run_kod
from proposers import make_proposer

from kod_proposals.core.boxes import compute_bounding_boxes, iou
from kod_proposals.proposing.proposer import Proposer

PROPOSAL_COUNT = 100
MATCH_IOU_THRESHOLD = 0.5
# Approximates an object's outline, in coordinates that are normalised to its box.
OCTAGON = np.array([(0.2, 0), (0.8, 0), (1, 0.2), (1, 0.8), (0.8, 1), (0.2, 1), (0, 0.8), (0, 0.2)])


def compute_average_precision(proposer: Proposer, labelled_images):
    """Return the class-agnostic average precision on a list of (image, true boxes)."""
    scored_matches = []
    for image, true_boxes in labelled_images:
        proposals = proposer.update(image)[:PROPOSAL_COUNT]
        ious = iou(proposals.boxes, true_boxes)
        for score, proposal_ious in zip(proposals.scores, ious, strict=True):
            is_match = proposal_ious.max(initial=0) >= MATCH_IOU_THRESHOLD
            scored_matches.append((score, is_match))
            if is_match:
                ious[:, proposal_ious.argmax()] = 0  # An object matches one proposal only.
    matches = np.array([is_match for _, is_match in sorted(scored_matches, reverse=True)])
    precisions = matches.cumsum() / np.arange(1, len(matches) + 1)
    interpolated_precisions = np.maximum.accumulate(precisions[::-1])[::-1]
    object_count = sum(len(true_boxes) for _, true_boxes in labelled_images)
    return float(interpolated_precisions @ matches / object_count)


def rotate_upside_down(image, boxes):
    """Return the image and its boxes, rotated by 180 degrees."""
    return cv2.flip(image, -1), np.hstack([image.shape[1::-1] - boxes[:, :2] - boxes[:, 2:], boxes[:, 2:]])


def distort_as_fisheye(image, boxes):
    """Return the image and its boxes, as an equidistant fisheye lens would project them."""
    size = image.shape[1::-1]
    centre = np.divide(size, 2)
    focal_length_px = 0.55 * size[0]

    def map_radii(points, function):
        radii = np.linalg.norm(points - centre, axis=-1, keepdims=True) / focal_length_px + 1e-6
        return centre + (points - centre) * function(radii) / radii

    source_pixels = map_radii(np.indices(size).T, np.tan).astype(np.float32)
    outlines = boxes[:, None, :2] + boxes[:, None, 2:] * OCTAGON
    return cv2.remap(image, source_pixels, None, cv2.INTER_LINEAR), compute_bounding_boxes(
        map_radii(outlines, np.arctan)
    )


def underexpose(image, boxes):
    """Return the image at a fifth of its brightness with sensor noise, and the unchanged boxes."""
    noise = np.random.default_rng(0).normal(0, 2, image.shape)
    return (image / 5 + noise).clip(0, 255).astype(np.uint8), boxes


def benchmark_key_frames(context: BenchmarkContext):
    """Print each room's average precision, for two presets and three degradations."""
    rooms = [context.read_labelled_images(room) for room in ROOM_NAMES]
    cases = {preset: (preset, rooms) for preset in ("default", "thorough")}
    for name, degrade in {"upside_down": rotate_upside_down, "fisheye": distort_as_fisheye, "dim": underexpose}.items():
        cases[name] = "default", [[degrade(image, boxes) for image, boxes in room] for room in rooms]
    print_row("AP", *ROOM_NAMES, "mean")
    for name, (preset, case_rooms) in cases.items():
        precisions = [
            compute_average_precision(make_proposer(preset, f"count={PROPOSAL_COUNT}"), room) for room in case_rooms
        ]
        print_row(name, *precisions, float(np.mean(precisions)))


def benchmark_site_adaptation(context: BenchmarkContext):
    """Train on the first half of a room's video, and print the average precision on the second."""
    for room in ("lab", "uw-meeting"):
        images = [shot.image for shot in context.read_frames(room)]
        half_count = len(images) // 2
        stride = max(1, len(images) // 200)
        training_directory = context.write_image_directory(f"{room}-half", images[:half_count:stride], ".jpg")
        model_directory = context.scratch_directory / f"{room}-site"
        result = run_kod("train", "site", training_directory, "-o", model_directory, "--frames", 30, "--steps", 200)
        test_images = context.read_labelled_images(room, half_count)
        for name, network_path in (("shipped", ""), ("learned", model_directory / "proposer.onnx")):
            proposer = make_proposer("default", f"count={PROPOSAL_COUNT}", f"network={network_path}")
            print_row(f"{room}, {name}", compute_average_precision(proposer, test_images))
        print_row("", f"{result.cpu_time_s:.0f} s of CPU")
