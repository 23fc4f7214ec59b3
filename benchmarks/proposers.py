"""The proposal methods: their recall, and their time on one thread."""

import json
import shutil
import sqlite3
from contextlib import closing

import numpy as np
from common import ROOM_NAMES, BenchmarkContext, compute_mask_iou, measure_mean_time_s, print_row, run_kod

from kod_proposals.codecs.image import read_image
from kod_proposals.core.boxes import iou
from kod_proposals.datasets.image_sets import read_image_set
from kod_proposals.evaluation.proposal_metrics import compute_proposal_curves
from kod_proposals.io.image_listing import list_images
from kod_proposals.presets import load_parameters
from kod_proposals.proposing.proposer import Proposer
from kod_proposals.proposing.transfer.database import add_images

RECALL_NAMES = ("recall@10", "recall@50", "recall@200", "recall0.7@10", "recall0.7@50", "recall0.7@200")


def make_proposer(preset, *overrides) -> Proposer:
    """Return a proposer, which makes 200 proposals unless `overrides` set `count`."""
    return Proposer(load_parameters(preset, ["count=200", *overrides]).proposer)


def evaluate_image_set(context: BenchmarkContext, image_set_name, *options):
    """Run `kod propose` with `options`, and return the metrics of `kod eval`."""
    image_set_directory = context.data_directory / "images" / image_set_name
    proposals_path = context.scratch_directory / "boxes.json"
    run_kod("propose", image_set_directory, "-o", proposals_path, *options)
    return json.loads(run_kod("eval", proposals_path, image_set_directory).stdout)


def evaluate_proposer(proposer: Proposer, labelled_images):
    """Return the proposal metrics on a list of (image, true boxes)."""
    true_boxes = {str(index): boxes for index, (_, boxes) in enumerate(labelled_images)}
    proposed_boxes = {str(index): proposer.update(image).boxes for index, (image, _) in enumerate(labelled_images)}
    return compute_proposal_curves(true_boxes, proposed_boxes).compute_metrics()


def print_speed(name, proposer: Proposer, image_paths, peer_time_s):
    """Print the proposer's time per image, and its speed-up over the peer."""
    time_s = measure_mean_time_s(proposer.update, [read_image(path) for path in image_paths] * 3)
    print_row(name, f"{1000 * time_s:.1f} ms an image", f"{peer_time_s / time_s:.0f} times faster")


def print_mask_iou(context: BenchmarkContext, preset):
    """Print the mean mask IoU of each object's best proposal on nyu-val, where the box IoU is at least 0.5."""
    proposer = make_proposer(preset)
    mask_ious = []
    for path, labels in read_image_set(context.data_directory / "images/nyu-val"):
        image = read_image(path)
        proposals = proposer.update(image)
        label_image = labels.rasterise_masks(image.shape[:2])
        for index, box_ious in enumerate(iou(labels.boxes, proposals.boxes)):
            if labels.is_evaluated[index] and box_ious.max(initial=0) >= 0.5:
                best_index = box_ious.argmax()
                true_mask = label_image == index + 1
                mask_ious.append(compute_mask_iou(proposals.masks[best_index], proposals.boxes[best_index], true_mask))
    print_row(f"mask overlap, {preset}", float(np.mean(mask_ious)), f"{len(mask_ious)} objects")


def benchmark_learned_and_saliency(context: BenchmarkContext):
    """Print the speed, the mask accuracy and the recall of the learned and the saliency method."""
    image_paths = list_images(context.data_directory / "images/nyu-val/images")[::20]
    peer_time_s = context.run_peer("search", "fast", *image_paths)["seconds"]
    print_row("Selective Search, fast", f"{1000 * peer_time_s:.0f} ms an image")
    for override in ("method=learned", "token_side=20", "method=saliency"):
        print_speed(override, make_proposer("default", override), image_paths, peer_time_s)
    for preset in ("default", "thorough"):
        print_mask_iou(context, preset)
    print_row("", *RECALL_NAMES)
    for method in ("learned", "saliency"):
        for image_set_name in ("nyu-val", "voc-val"):
            metrics = evaluate_image_set(context, image_set_name, "--method", method)
            print_row(f"{method} on {image_set_name}", *map(metrics.get, RECALL_NAMES))
        for room in ROOM_NAMES[:2]:
            proposer = make_proposer("default", f"method={method}")
            metrics = evaluate_proposer(proposer, context.read_labelled_images(room))
            print_row(f"{method} on the key frames of {room}", *map(metrics.get, RECALL_NAMES))


def benchmark_transfer_within_site(context: BenchmarkContext):
    """Print the accuracy of box transfer from the even key frames of a video to the odd ones."""
    labelled_images = context.read_labelled_images()
    database_path = context.scratch_directory / "site"
    add_images(database_path, labelled_images[::2], None)
    for override in ("warped=0", "flow=sift", "flow=dis"):
        proposer = make_proposer("default", "method=transfer", f"database={database_path}", override)
        metrics = evaluate_proposer(proposer, labelled_images[1::2])
        print_row(override, *(f"{name} {metrics[name]:.3f}" for name in ("abo@20", "abo@67")))


def enlarge_database(source_path, target_path):
    """Copy a box-transfer database, and add duplicates of its images under random digests."""
    shutil.copy(source_path, target_path)
    statement = "INSERT INTO images SELECT randomblob(32), boxes, feature, thumbnail FROM images LIMIT 2500"
    with closing(sqlite3.connect(target_path)) as connection, connection:
        for _ in range(9):
            connection.execute(statement)


def benchmark_transfer(context: BenchmarkContext):
    """Print the speed, the memory and the accuracy of box transfer from voc-train to voc-val."""
    small_path = context.scratch_directory / "small"
    large_path = context.scratch_directory / "large"
    result = run_kod("index", context.data_directory / "images/voc-train", "-o", small_path)
    print_row("kod index voc-train", f"{result.wall_time_s:.1f} s")
    enlarge_database(small_path, large_path)
    image_paths = list_images(context.data_directory / "images/voc-val/JPEGImages")[::40]
    peer_time_s = context.run_peer("search", "quality", *image_paths)["seconds"]
    print_row("Selective Search, quality", f"{1000 * peer_time_s:.0f} ms an image")
    for preset, database_path in (("default", small_path), ("paper", small_path), ("default", large_path)):
        proposer = make_proposer(preset, "method=transfer", f"database={database_path}")
        print_speed(f"{preset}, {database_path.name} database", proposer, image_paths, peer_time_s)
        options = ["--preset", preset, "--method", "transfer", "--database", database_path]
        result = run_kod("propose", image_paths[0], "-o", context.scratch_directory / "one.json", *options)
        print_row("", f"{result.peak_memory_mb:.0f} MB")
        if database_path == small_path:
            metrics = evaluate_image_set(context, "voc-val", *options)
            print_row("", *(f"{name} {metrics[name]}" for name in ("abo@20", "abo@67", "abo@100")))
