"""The faces that person redaction misses, according to an independent face detector; and what redaction costs."""

import numpy as np
from common import ROOM_NAMES, BenchmarkContext, print_row, run_kod

from kod_proposals.codecs.image import read_image
from kod_proposals.core.boxes import intersection_over_area, to_boxes
from kod_proposals.datasets.image_sets import read_image_set
from kod_proposals.io.recording import Shot
from kod_proposals.observation.views import REDACTION_GREY_LEVEL, View
from kod_proposals.pipeline import Pipeline
from kod_proposals.presets import load_parameters

FRAME_HEIGHT_PX = 500
FRAME_WIDTH_PX = 640
FRAME_RATE_HZ = 5
PAN_STEP_PX = 80
PHOTOGRAPH_GAP_PX = 20
MIN_FACE_SIDE_PX = 24
# The preset and `allow_people` of each case.
CASES = {"allow_people": ("default", True), "default": ("default", False), "thorough": ("thorough", False)}
NIGHT_CASE_NAME = "default, night camera"


def detect_faces(context: BenchmarkContext, directory_name, images):
    """Return the (N, 4) face boxes of each image."""
    image_directory = context.write_image_directory(directory_name, images)
    return [to_boxes(boxes) for boxes in context.run_peer("faces", image_directory)]


def collect_output_views(shots, store_path, preset, allow_people) -> tuple[list[View], int]:
    """Run the pipeline. Return the distinct views that it stores or announces, and its candidate count."""
    with Pipeline(load_parameters(preset, [f"store={store_path}", f"allow_people={allow_people}"])) as pipeline:
        views = [event.crop for step in pipeline.run(shots) for event in step.events if event.crop]
        records = pipeline.consolidator.ranking()
        for record in records:
            views += pipeline.consolidator.inventory.views(record.id, -1)
        return list({view.jpeg: view for view in views}.values()), len(records)


def make_people_panorama(context: BenchmarkContext):
    """Return one wide image with voc-val's photographs of people in a row, and the (N, 4) face boxes in it."""
    image_set = read_image_set(context.data_directory / "images/voc-val")
    photographs = [read_image(path) for path, labels in image_set if "person" in labels.names]
    lefts = FRAME_WIDTH_PX + np.cumsum([0] + [photograph.shape[1] + PHOTOGRAPH_GAP_PX for photograph in photographs])
    panorama = np.full((FRAME_HEIGHT_PX, lefts[-1] + FRAME_WIDTH_PX, 3), 200, np.uint8)
    face_boxes = []
    detections = detect_faces(context, "photographs", photographs)
    for photograph, boxes, left in zip(photographs, detections, lefts[:-1], strict=True):
        height, width = photograph.shape[:2]
        top = (FRAME_HEIGHT_PX - height) // 2
        panorama[top : top + height, left : left + width] = photograph
        face_boxes += [box + np.array([left, top, 0, 0]) for box in boxes if box[2:].max() >= MIN_FACE_SIDE_PX]
    return panorama, np.array(face_boxes)


def compute_visible_fraction(face_box, crop):
    """Return the fraction of `face_box`, in the pixels of `crop`, that the crop shows unredacted."""
    x, y, width, height = np.rint(face_box).astype(int)
    face_pixels = crop[max(y, 0) : max(y + height, 0), max(x, 0) : max(x + width, 0)]
    is_visible = np.abs(face_pixels - float(REDACTION_GREY_LEVEL)).max(2, initial=0) > 8
    return np.count_nonzero(is_visible) / (width * height)


def simulate_night_camera(image, random):
    """Return the red channel as a grey image with a raised gamma and sensor noise."""
    grey = 178 * np.sqrt(image[..., 2:] / 255) + random.normal(0, 6, image.shape[:2])[..., None]
    return np.repeat(grey.clip(0, 255).astype(np.uint8), 3, 2)


def benchmark_panorama(context: BenchmarkContext):
    """Pan over the panorama, and print how many of its faces are detectable or half visible in the output."""
    panorama, face_boxes = make_people_panorama(context)
    random = np.random.default_rng(0)
    print_row(f"a pan over {len(face_boxes)} faces", "candidates", "crops", "faces found", "faces half shown")
    for name, (preset, allow_people) in (CASES | {NIGHT_CASE_NAME: CASES["default"]}).items():
        lefts = range(0, panorama.shape[1] - FRAME_WIDTH_PX, PAN_STEP_PX)
        images = (panorama[:, left : left + FRAME_WIDTH_PX].copy() for left in lefts)
        if name == NIGHT_CASE_NAME:
            images = (simulate_night_camera(image, random) for image in images)
        shots = (Shot(image, number * 10**9 // FRAME_RATE_HZ) for number, image in enumerate(images))
        store_path = context.scratch_directory / f"{name}.sqlite"
        views, candidate_count = collect_output_views(shots, store_path, preset, allow_people)
        crops = [view.decode_pixels() for view in views]
        detected_indices: set[int] = set()
        visible_indices = set()
        for view, crop, detected_boxes in zip(views, crops, detect_faces(context, name, crops), strict=True):
            boxes_in_crop = face_boxes - np.array([view.frame * PAN_STEP_PX + view.crop_box[0], view.crop_box[1], 0, 0])
            is_detected = (intersection_over_area(detected_boxes, boxes_in_crop) > 0.5).any(0)
            detected_indices.update(np.flatnonzero(is_detected))
            for index in np.flatnonzero(np.abs(boxes_in_crop[:, 0]) < FRAME_WIDTH_PX):
                if compute_visible_fraction(boxes_in_crop[index], crop) > 0.5:
                    visible_indices.add(index)
        print_row(name, candidate_count, len(views), len(detected_indices), len(visible_indices))


def benchmark_video_with_people(context: BenchmarkContext):
    """Print how many faces are detectable in the output for tum-rpy."""
    for name, (preset, allow_people) in CASES.items():
        store_path = context.scratch_directory / f"{name}.tum"
        views, _ = collect_output_views(context.read_frames("tum-rpy"), store_path, preset, allow_people)
        detections = detect_faces(context, f"tum-{name}", [view.decode_pixels() for view in views])
        print_row(f"tum-rpy, {name}", len(views), "crops", sum(map(len, detections)), "faces")


def benchmark_redaction_cost(context: BenchmarkContext):
    """Print each room's recall and CPU time, without and with the person detector."""
    print_row("the check", "found@2x off", "on", "CPU seconds off", "on")
    rows = []
    for room in ROOM_NAMES:
        recalls = []
        cpu_times_s = []
        for allow_people in (True, False):
            options = ["-o", context.output_directory, "--set", f"allow_people={allow_people}", "--set", "threads=1"]
            cpu_times_s.append(run_kod("run", context.get_video_path(room), *options).cpu_time_s)
            recalls.append(context.evaluate_run(context.output_directory, room).compute_metrics()["found@2x"])
        rows.append(recalls + cpu_times_s)
        print_row(room, *rows[-1])
    print_row("mean", *np.mean(rows, 0))


def benchmark_person_detection(context: BenchmarkContext):
    """Print the three tables of this module."""
    benchmark_panorama(context)
    benchmark_video_with_people(context)
    benchmark_redaction_cost(context)
