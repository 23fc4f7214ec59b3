"""Detects the format of labels and reads them: label images, COCO JSON, VOC XML, CVAT XML, YOLO text or MOT text."""

import json
import re
from collections.abc import Callable
from itertools import compress
from pathlib import Path
from xml.etree import ElementTree

import cv2
import numpy as np
from scipy import ndimage

from kod_proposals.codecs.image import open_with_pillow
from kod_proposals.core.array_types import Boxes, IntArray, PixelMask
from kod_proposals.datasets.coco import read_coco
from kod_proposals.datasets.cvat import read_cvat
from kod_proposals.datasets.image_labels import (
    ErrorHandler,
    ImageLabels,
    LabelImage,
    check_pixel_count,
    is_large_enough,
    raise_error,
    translate_label_errors,
)
from kod_proposals.datasets.layouts import index_dataset_images
from kod_proposals.datasets.mot import read_mot
from kod_proposals.datasets.voc import read_voc
from kod_proposals.datasets.yolo import read_yolo
from kod_proposals.errors import InputError

METADATA_FILE_NAMES = ("classes.txt", "train.txt", "val.txt", "test.txt", "objects.json")
# VOC outlines each object with this value and colour.
VOC_VOID_VALUE = 255
VOC_VOID_COLOUR = bytes((224, 224, 192))
OUTLINE_KERNEL_SIDE_PX = 15  # An outline lies within the objects' dilation by a square of this size.
MAX_LABEL_VALUE_COUNT = 4095  # An image with more distinct values is a photograph.


def read_labels(path: Path, on_error: ErrorHandler = raise_error) -> dict[str, ImageLabels]:
    """Return labels by the stem of the image's name, from a file, a directory of label files, or a data set.

    `on_error` receives the error of each image whose labels are malformed. If it returns, that image is omitted.
    """
    if not path.exists():
        raise InputError(f"{path} does not exist")
    if not path.is_file():
        return _read_label_directory(path, on_error)
    with translate_label_errors(path):
        return _read_label_file(path, on_error)


def read_key_frame_labels(path: Path) -> dict[int, ImageLabels]:
    """Return a sequence's evaluated objects by frame number, in ascending order."""
    labels_by_frame = {}
    for image_name, labels in read_labels(path).items():
        frame_text = image_name.removeprefix("frame_")
        if not frame_text.isdecimal():
            raise InputError(f"{path}: '{image_name}' is not a frame number; name keyframes as `kod frames` does")
        names = list(compress(labels.names, labels.is_evaluated))
        if len(set(names)) < len(names):
            raise InputError(f"{path}: two objects on frame {image_name} share an identity; give each its own track id")
        boxes = labels.boxes[labels.is_evaluated]
        labels_by_frame[int(frame_text)] = ImageLabels(boxes, names, np.ones(len(names), bool))
    return dict(sorted(labels_by_frame.items()))


def read_object_names(label_directory: Path) -> dict[str, str]:
    """Return the display names in objects.json by label image value. The file is optional."""
    path = label_directory / "objects.json"
    if not path.is_file():
        return {}
    with translate_label_errors(path):
        names = json.loads(path.read_bytes())
        if not (isinstance(names, dict) and all(isinstance(name, str) for name in names.values())):
            raise ValueError('it must give a name for each value, such as {"1": "mug"}')
    return names


def _read_label_file(path: Path, on_error: ErrorHandler) -> dict[str, ImageLabels]:
    suffix = path.suffix.lower()
    if suffix == ".json":
        return read_coco(path, on_error)
    if suffix != ".xml":
        return read_mot(path)
    root = ElementTree.parse(path).getroot()
    return read_cvat(root) if root.tag == "annotations" else {path.stem: read_voc(path)}


def _read_label_directory(directory: Path, on_error: ErrorHandler) -> dict[str, ImageLabels]:
    """Try the known layouts, from the most specific to the most ambiguous."""
    if paths := _find_files(directory, "annotations.xml", "gt/gt.txt"):
        return read_labels(paths[0], on_error)
    if paths := _find_files(directory, "Annotations/*.xml", "labels/*.png", "SegmentationObject/*.png", "*.xml"):
        read_file = read_voc if paths[0].suffix.lower() == ".xml" else _read_label_image
        return _read_per_image_files(paths, read_file, on_error)

    # COCO precedes label images, because the photographs beside a COCO file may also be PNGs.
    coco_patterns = ("annotations/instances_*.json", "annotations/*.json", "*coco*.json", "annotations.json")
    coco_paths = _find_files(directory, *coco_patterns)
    if len(coco_paths) > 1:
        file_names = ", ".join(path.name for path in coco_paths)
        raise InputError(f"{directory} holds several COCO files; name one: {file_names}")
    if coco_paths:
        return read_labels(coco_paths[0], on_error)

    png_paths = _find_files(directory, "*.png")
    text_paths = _find_files(directory, "labels/*.txt", "labels/*/*.txt", "obj_train_data/*.txt", "*.txt")
    if png_paths and {path.stem for path in png_paths}.isdisjoint(path.stem for path in text_paths):
        return _read_per_image_files(png_paths, _read_label_image, on_error)
    json_paths = _find_files(directory, "*.json")
    has_yolo_layout = len(text_paths) > 1 or any(path.parent != directory for path in text_paths)
    if len(json_paths) == 1 and not has_yolo_layout:
        return read_labels(json_paths[0], on_error)
    if text_paths:
        image_paths = index_dataset_images(directory)
        return _read_per_image_files(text_paths, lambda path: read_yolo(path, image_paths.get(path.stem)), on_error)
    raise InputError(
        f"{directory} holds no labels: expected label images, COCO JSON, VOC or CVAT XML, or YOLO or MOT text"
    )


def _find_files(directory: Path, *patterns: str) -> list[Path]:
    """Return the sorted matches of the first glob pattern that matches any label file. The suffix ignores case."""
    for pattern in patterns:
        caseless_pattern = re.sub(r"[a-z](?=[a-z]*$)", lambda match: f"[{match[0]}{match[0].upper()}]", pattern)
        paths = sorted(filter(_can_be_label_file, directory.glob(caseless_pattern)))
        if paths:
            return paths
    return []


def _can_be_label_file(path: Path) -> bool:
    return path.name not in METADATA_FILE_NAMES and not path.name.startswith((".", "README"))


def _read_per_image_files(
    paths: list[Path], read_file: Callable[[Path], ImageLabels], on_error: ErrorHandler
) -> dict[str, ImageLabels]:
    labels_by_image: dict[str, ImageLabels] = {}
    for path in paths:
        if path.stem in labels_by_image:
            raise InputError(f"{path} is the second label file named {path.stem}; give the directory of one split")
        with translate_label_errors(path, on_error):
            labels_by_image[path.stem] = read_file(path)
    return labels_by_image


def _read_label_image(path: Path) -> ImageLabels:
    """Read a PNG in which each object has its own value or colour. That value is the object's name."""
    values, label_image = _decode_label_image(path)
    boxes = compute_region_boxes(label_image, len(values))
    areas_px = np.bincount(label_image.ravel())[1:]
    return ImageLabels(
        boxes=boxes,
        names=[str(value) for value in values],
        is_evaluated=is_large_enough(boxes, areas_px),
        rasterise_masks=lambda _: _decode_label_image(path)[1],  # Decoded again, so that no image stays in memory.
    )


def compute_region_boxes(label_image: LabelImage, region_count: int) -> Boxes:
    """Return the bounding box of each value from 1 to `region_count`. An absent value gives a row of zeros."""
    boxes = np.zeros((region_count, 4))
    for index, slices in enumerate(ndimage.find_objects(label_image, region_count)[:region_count]):
        if slices:
            rows, columns = slices
            boxes[index] = columns.start, rows.start, columns.stop - columns.start, rows.stop - rows.start
    return boxes


def _decode_label_image(path: Path) -> tuple[IntArray, LabelImage]:
    """Return the objects' sorted pixel values (N,), and the image with those values renumbered from 1."""
    with open_with_pillow(path) as image:
        image_size = image.size
    check_pixel_count(*image_size)
    with open_with_pillow(path) as image:
        pixels = np.asarray(image.convert("RGB") if image.mode in ("LA", "RGBA") else image).astype(np.int32)
        has_voc_palette = image.mode == "P" and bytes(image.getpalette()[3 * VOC_VOID_VALUE :]) == VOC_VOID_COLOUR
    if pixels.ndim == 3:
        pixels = pixels @ np.array([1 << 16, 1 << 8, 1], np.int32)
        pixels[pixels == int.from_bytes(VOC_VOID_COLOUR, "big")] = 0
    else:
        void_mask = pixels == VOC_VOID_VALUE
        if void_mask.any() and (has_voc_palette or _is_outline(void_mask, (pixels > 0) & ~void_mask)):
            pixels[void_mask] = 0
    values = np.unique(pixels[pixels > 0])
    if len(values) > MAX_LABEL_VALUE_COUNT:
        raise ValueError(f"it has {len(values)} distinct values, so it is a photograph and not a label image")
    return values, np.searchsorted(values, pixels, side="right").astype(np.uint16)


def _is_outline(region_mask: PixelMask, object_mask: PixelMask) -> bool:
    """Return whether most of the region is near the objects, and it covers most of their border."""
    kernel = np.ones((OUTLINE_KERNEL_SIDE_PX, OUTLINE_KERNEL_SIDE_PX), np.uint8)
    neighbourhood_mask = cv2.dilate(object_mask.view(np.uint8), kernel) > 0
    border_mask = (cv2.dilate(object_mask.view(np.uint8), None) > 0) & ~object_mask
    return bool(neighbourhood_mask[region_mask].mean() > 0.5 and region_mask[border_mask].mean() > 0.5)
