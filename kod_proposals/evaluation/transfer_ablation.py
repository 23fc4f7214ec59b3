"""Box transfer's average best overlap (ABO) by the number of boxes: Chavali and Batra's figure 2, with baselines."""

import copy
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from tqdm import tqdm

from kod_proposals.codecs.image import read_image
from kod_proposals.core.array_types import Boxes, FloatArray
from kod_proposals.core.images import compute_box_scale, resize_to_working_resolution
from kod_proposals.datasets.image_sets import read_image_set
from kod_proposals.evaluation.proposal_metrics import compute_proposal_curves
from kod_proposals.parameters import ProposerParameters, TrackerParameters
from kod_proposals.presets import load_parameters
from kod_proposals.proposing.transfer.database import TransferDatabase
from kod_proposals.proposing.transfer.method import TransferProposalMethod
from kod_proposals.proposing.transfer.retrieval_features import (
    FEATURE_EXTRACTORS,
    compute_retrieval_feature,
    make_thumbnail,
)
from kod_proposals.proposing.transfer.selection import select_by_coverage
from kod_proposals.results.proposal_file import read_proposals

NEIGHBOUR_COUNTS = (5, 10, 15, 20)
BOX_COUNT = 100
DATABASE_SIZE_DIVISORS = (100, 10, 3, 1)
FIXED_BASELINE_NAME = "fixed boxes, blind"  # The same boxes for every image.


class _Variant(NamedTuple):
    """One curve: a method, limited to `neighbour_count` neighbours if that is set."""

    name: str
    method: TransferProposalMethod
    neighbour_count: int | None = None


def run_transfer_ablation(
    database_path: Path, labels_path: Path, peer_path: Path | None
) -> dict[str, dict[str, FloatArray]]:
    """Return ABO curves (BOX_COUNT,) by panel title and curve name.

    `peer_path` is another method's proposal file. If it is given, only the images in that file are evaluated.
    """
    cv2.setNumThreads(1)
    database = TransferDatabase(database_path)
    boxes_by_curve = {peer_path.stem: read_proposals(peer_path)} if peer_path else {}
    baseline_names = [FIXED_BASELINE_NAME, *boxes_by_curve]
    images = read_image_set(labels_path)
    if peer_path:
        images = [(path, labels) for path, labels in images if path.stem in boxes_by_curve[peer_path.stem]]
    panels = _build_panels(database)
    variants = [variant for panel in panels.values() for variant in panel]

    image_paths = [path for path, _ in images]
    with ThreadPoolExecutor(TrackerParameters.threads) as pool:
        results = pool.map(partial(_propose_boxes, variants, _select_fixed_boxes(database)), image_paths)
        progress = tqdm(results, total=len(images), unit="image", disable=None)
        for image_path, image_boxes in zip(image_paths, progress, strict=True):
            for curve_name, boxes in image_boxes.items():
                boxes_by_curve.setdefault(curve_name, {})[image_path.stem] = boxes

    ground_truth = {path.stem: labels.boxes[labels.is_evaluated] for path, labels in images}
    curves = {
        curve_name: compute_proposal_curves(ground_truth, boxes_by_image).average_best_overlap[:BOX_COUNT]
        for curve_name, boxes_by_image in boxes_by_curve.items()
    }
    curves_by_panel = {}
    for title, panel in panels.items():
        curve_names = [variant.name for variant in panel] + baseline_names
        curves_by_panel[title] = {curve_name: curves[curve_name] for curve_name in curve_names}
    return curves_by_panel


def _build_panels(database: TransferDatabase) -> dict[str, list[_Variant]]:
    paper_parameters = replace(load_parameters("paper").proposer, count=BOX_COUNT)
    default_parameters = ProposerParameters(count=BOX_COUNT)

    def make_variant(name: str, parameters: ProposerParameters, source: TransferDatabase = database) -> _Variant:
        return _Variant(name, TransferProposalMethod(parameters, source))

    panels: dict[str, list[_Variant]] = {}
    paper_methods = {}
    for feature_name in FEATURE_EXTRACTORS:
        method = TransferProposalMethod(paper_parameters, _copy_with_feature(database, feature_name))
        paper_methods[feature_name] = method
        panels[f"As the paper: {feature_name}"] = [
            _Variant(f"{feature_name}, k = {count}", method, count) for count in NEIGHBOUR_COUNTS
        ]
    panels["Flow, at k = 20"] = [
        make_variant("no flow", replace(paper_parameters, warped=0)),
        make_variant("DIS flow", replace(paper_parameters, flow="dis")),
        _Variant("SIFT flow", paper_methods[database.feature_name], NEIGHBOUR_COUNTS[-1]),
    ]
    panels["The default"] = [
        make_variant("default", default_parameters),
        make_variant("default, no flow", replace(default_parameters, warped=0)),
        make_variant("default, not guided", replace(default_parameters, guided=False)),
    ]
    subsets = [
        _copy_first_images(database, max(1, len(database.boxes) // divisor)) for divisor in DATABASE_SIZE_DIVISORS
    ]
    panels["Size of the database"] = [
        make_variant(f"default, {len(subset.boxes)} images", default_parameters, subset) for subset in subsets
    ]
    return panels


def _copy_with_feature(database: TransferDatabase, feature_name: str) -> TransferDatabase:
    """Return a shallow copy of `database` that retrieves by `feature_name`."""
    database_copy = copy.copy(database)
    if feature_name != database.feature_name:
        image_indices = tqdm(range(len(database.boxes)), feature_name, unit="image", disable=None)
        features = [compute_retrieval_feature(database.read_thumbnail(index), feature_name) for index in image_indices]
        database_copy.feature_name = feature_name
        database_copy.features = np.array(features)
    return database_copy


def _copy_first_images(database: TransferDatabase, image_count: int) -> TransferDatabase:
    subset = copy.copy(database)
    subset.features = database.features[:image_count]
    subset.boxes = database.boxes[:image_count]
    return subset


def _select_fixed_boxes(database: TransferDatabase) -> Boxes:
    """Return the boxes that best cover all of the database's boxes, in normalised coordinates."""
    all_boxes = np.vstack(database.boxes)
    return select_by_coverage(np.random.default_rng(0).permutation(all_boxes), np.ones(len(all_boxes)), BOX_COUNT)[0]


def _propose_boxes(variants: list[_Variant], fixed_boxes: Boxes, image_path: Path) -> dict[str, Boxes]:
    """Return the boxes of each curve for one image, in pixels of the original image."""
    original_image = read_image(image_path)
    image = resize_to_working_resolution(original_image)
    thumbnail = make_thumbnail(image)
    box_scale = compute_box_scale(image, original_image)
    methods = {variant.method for variant in variants}
    neighbours_by_method = {method: method.find_neighbours(thumbnail) for method in methods}
    boxes_by_curve = {FIXED_BASELINE_NAME: fixed_boxes * np.tile(original_image.shape[1::-1], 2)}
    for variant in variants:
        neighbours = neighbours_by_method[variant.method][: variant.neighbour_count]
        boxes_by_curve[variant.name] = variant.method.select_proposals(image, thumbnail, neighbours).boxes * box_scale
    return boxes_by_curve
