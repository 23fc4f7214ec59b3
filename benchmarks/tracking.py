"""The level-set tracker beside KCF and CSRT, and the cost of a static camera."""

import time
from dataclasses import replace
from itertools import count, islice

import cv2
import numpy as np
from common import VIDEO_RATE_HZ, BenchmarkContext, compute_mask_iou, print_row

from kod_proposals.core.boxes import iou
from kod_proposals.core.images import compute_box_scale
from kod_proposals.io.image_listing import list_images
from kod_proposals.io.inputs import open_input
from kod_proposals.io.recording import Shot
from kod_proposals.masks import extract_box_and_mask
from kod_proposals.pipeline import Pipeline
from kod_proposals.presets import load_parameters
from kod_proposals.proposing.proposals import Proposals
from kod_proposals.proposing.proposer import Proposer
from kod_proposals.sensing.frames import Framer
from kod_proposals.tracking.tracker import Tracker

PRESETS = ("paper", "default")
PEER_TRACKER_NAMES = ("KCF", "CSRT")
CUTOUT_SIDE_PX = 90


def make_tracker(preset) -> Tracker:
    """Return a single-threaded tracker that never ends a track, so that all trackers are evaluated on all frames."""
    parameters = replace(
        load_parameters(preset).tracker,
        min_confidence=0,
        min_convexity=0,
        min_backward_overlap=0,
        max_speed=1000,
        max_area=1,
        birth_margin=0,
        birth_steps=0,
        merge_overlap=1,
        threads=1,
    )
    return Tracker(parameters)


def track_proposals(shots, proposals: Proposals, preset="paper"):
    """Track the first frame's `proposals`. Return each frame's tracks, and the seconds per track and frame."""
    framer = Framer(0)
    tracker = make_tracker(preset)
    frames = [framer.update(*shot) for shot in shots]
    tracker.accept(0, replace(proposals, boxes=proposals.boxes * compute_box_scale(frames[0].image, frames[0].small)))
    first_tracks = tracker.update(frames[0])
    start_s = time.perf_counter()
    later_tracks = [tracker.update(frame) for frame in frames[1:]]
    return [first_tracks, *later_tracks], (time.perf_counter() - start_s) / sum(map(len, later_tracks))


def run_peer_tracker(context: BenchmarkContext, tracker_name, shots, box):
    """Track `box` from the first frame with one of OpenCV's trackers. Return its "seconds" and "boxes"."""
    clip_path = context.scratch_directory / "clip.npz"
    np.savez(clip_path, images=[shot.image for shot in shots], box=box)
    return context.run_peer("track", tracker_name, clip_path)


def paste_cutout(context: BenchmarkContext, images):
    """Return copies of `images` with the data set's first cut-out object pasted in."""
    cutout = cv2.imread(str(min((context.data_directory / "cutouts").glob("*.png"))), cv2.IMREAD_UNCHANGED)
    scale = CUTOUT_SIDE_PX / max(cutout.shape)
    cutout = cv2.resize(cutout, None, fx=scale, fy=scale)
    height, width = cutout.shape[:2]
    copies = [image.copy() for image in images]
    for image in copies:
        cv2.copyTo(cutout[..., :3], cutout[..., 3], image[300 : 300 + height, 280 : 280 + width])
    return copies


def benchmark_static_camera(context: BenchmarkContext):
    """Print the pipeline's CPU time on a moving camera, and on its last frame with sensor noise and flicker."""
    moving_images = [shot.image for shot in islice(context.read_frames(), 300)]
    generator = np.random.default_rng(0)
    static_images = []
    for gain in generator.uniform(0.95, 1.05, 30):
        noise = generator.normal(0, 4, moving_images[-1].shape)
        static_images.append((moving_images[-1] * gain + noise).clip(0, 255).astype(np.uint8))
    changed_images = paste_cutout(context, static_images)
    stamps_ns = count(0, 10**9 // VIDEO_RATE_HZ)
    with Pipeline(load_parameters("default", ["threads=1"])) as pipeline:

        def process_images(images):
            return [pipeline.update(Shot(image, next(stamps_ns))) for image in images]

        def measure_frame_cpu_time_ms(images):
            start_s = time.process_time()
            process_images(images)
            return 1000 * (time.process_time() - start_s) / len(images)

        process_images(moving_images[:30])
        print_row("moving, ms a frame", measure_frame_cpu_time_ms(moving_images[30:]))
        process_images(static_images * 6)
        print_row("still, ms a frame", measure_frame_cpu_time_ms(static_images * 20))
        steps = process_images(changed_images * 5)
    # This is the first `new` event of any candidate, which need not be the pasted object.
    new_times_s = [step.frame.time_s for step in steps if any(event.event == "new" for event in step.events)]
    delay_s = new_times_s[0] - steps[0].frame.time_s if new_times_s else "over 5"
    print_row("seconds until a new thing is announced", delay_s)


def benchmark_tracker_speed(context: BenchmarkContext):
    """Print the time per region of the paper's tracker, and of KCF."""
    shots = list(islice(context.read_frames(), 30))
    proposals = Proposer(load_parameters("paper").proposer).update(shots[0].image)
    track_proposals(shots[:3], proposals)  # Loads the kernels.
    _, time_s = track_proposals(shots, proposals)
    kcf_time_s = np.mean([run_peer_tracker(context, "KCF", shots, box)["seconds"] for box in proposals.boxes[::10]])
    print_row(
        f"{len(proposals)} regions, both passes",
        f"{1e6 * time_s:.0f} us a region",
        f"KCF {1e6 * kcf_time_s:.0f} us",
        f"{kcf_time_s / time_s:.0f} times faster",
    )


def evaluate_clip(context: BenchmarkContext, clip_directory):
    """Return, by tracker, the mean mask IoU, the mean box IoU and the ms per frame. The first frame is excluded."""
    shots = list(open_input(clip_directory / "video.mp4").shots)
    true_masks = [cv2.imread(str(path), cv2.IMREAD_UNCHANGED) > 0 for path in list_images(clip_directory / "labels")]
    true_boxes = [cv2.boundingRect(true_mask.view(np.uint8)) for true_mask in true_masks]
    first_box, first_mask = extract_box_and_mask(true_masks[0])
    rows = {}
    for preset in PRESETS:
        frame_tracks, time_s = track_proposals(shots, Proposals.from_boxes(first_box, [1], first_mask[None]), preset)
        ious = np.zeros((len(shots), 2))
        for number, (tracks, true_mask, true_box) in enumerate(zip(frame_tracks, true_masks, true_boxes, strict=True)):
            if len(tracks):
                ious[number, 0] = compute_mask_iou(tracks.masks[0], tracks.boxes[0], true_mask)
                ious[number, 1] = iou(tracks.boxes, true_box)[0, 0]
        rows[preset] = [*ious[1:].mean(0), 1000 * time_s]
    for name in PEER_TRACKER_NAMES:
        result = run_peer_tracker(context, name, shots, first_box)
        rows[name] = [np.nan, iou(result["boxes"], true_boxes).diagonal()[1:].mean(), 1000 * result["seconds"]]
    return rows


def benchmark_tracker(context: BenchmarkContext):
    """Print the trackers' speed, and their accuracy on clips of one moving object."""
    benchmark_tracker_speed(context)
    clip_directories = sorted((context.data_directory / "tracking").iterdir())
    clip_rows = [evaluate_clip(context, directory) for directory in clip_directories]
    print_row("one moving object", "mask overlap", "box overlap", "ms a frame")
    for name in (*PRESETS, *PEER_TRACKER_NAMES):
        print_row(name, *np.mean([rows[name] for rows in clip_rows], 0))
