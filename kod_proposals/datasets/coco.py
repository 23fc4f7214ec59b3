"""Reads COCO JSON, with polygons and run-length masks."""

import json
import warnings
from collections import defaultdict
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from kod_proposals.core.array_types import GreyImage
from kod_proposals.datasets.image_labels import (
    ErrorHandler,
    ImageLabels,
    ObjectAnnotation,
    build_image_labels,
    check_pixel_count,
    compute_bounding_box,
    get_unique_image_name,
    translate_label_errors,
)
from kod_proposals.results.serialisation import JsonObject


def read_coco(path: Path, on_error: ErrorHandler) -> dict[str, ImageLabels]:
    """Return the labels by image name. `on_error` receives the error of each image with malformed annotations."""
    content = json.loads(path.read_bytes())
    entries_by_image_id = defaultdict(list)
    for entry in content["annotations"]:
        entries_by_image_id[entry["image_id"]].append(entry)
    are_all_crowds = all(entry.get("iscrowd") for entry in content["annotations"])
    labels_by_image: dict[str, ImageLabels] = {}
    for image in content["images"]:
        image_name = get_unique_image_name(image["file_name"], labels_by_image)
        with translate_label_errors(f"{path}, image {image_name},", on_error):
            annotations = [_parse_annotation(entry, are_all_crowds) for entry in entries_by_image_id[image["id"]]]
            labels_by_image[image_name] = build_image_labels(annotations)
    return labels_by_image


def _parse_annotation(entry: JsonObject, are_all_crowds: bool) -> ObjectAnnotation:
    fields = entry | entry.get("attributes", {})
    name = str(fields.get("track_id", entry.get("category_id"))).removesuffix(".0")
    segmentation = entry.get("segmentation") or []
    box = entry.get("bbox")
    area_px = float(entry.get("area") or 0)
    is_crowd = bool(entry.get("iscrowd"))
    if isinstance(segmentation, list):
        polygons = tuple(np.array(polygon, float).reshape(-1, 2) for polygon in segmentation if polygon)
        if not box:
            box = compute_bounding_box(np.vstack(polygons)) if polygons else entry["bbox"]
        return ObjectAnnotation(name, box, polygons, area_px=area_px, is_ignored=is_crowd)
    # Labelling tools set `iscrowd` on every run-length mask. CVAT's annotations also have `attributes`.
    if are_all_crowds or "attributes" in entry:
        is_crowd = False
    decode_mask = partial(_decode_rle, segmentation)
    if not box:
        box = list(cv2.boundingRect(decode_mask()))
    return ObjectAnnotation(name, box, decode_mask=decode_mask, area_px=area_px, is_ignored=is_crowd)


def _decode_rle(rle: JsonObject) -> GreyImage:
    """Decode a compressed or uncompressed run-length mask."""
    from pycocotools.mask import decode, frPyObjects

    check_pixel_count(*rle["size"])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # pycocotools uses a deprecated NumPy API.
        compressed_rle = frPyObjects(rle, *rle["size"]) if isinstance(rle["counts"], list) else rle
        return np.ascontiguousarray(decode(compressed_rle))
