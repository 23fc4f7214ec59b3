"""Exports a COCO data set in CVAT's layout. Each view's crop is an image, annotated with its object's mask and name."""

import json
import os
import re
import shutil
import tempfile
from pathlib import Path
from zipfile import ZipFile

import cv2

from kod_proposals.core.array_types import GreyImage
from kod_proposals.core.atomic_write import check_output_path, make_file_signature, write_atomically
from kod_proposals.errors import InputError
from kod_proposals.export.sources import ExportSource, ObjectRecord
from kod_proposals.inventory.records import MAX_VIEW_COUNT
from kod_proposals.results.run_writer import CROP_FILE_PATTERN
from kod_proposals.results.serialisation import JsonObject

GENERATOR_NAME = make_file_signature("export")
COCO_FILE_SIGNATURE = rf'\A\{{"info": \{{"description": "{GENERATOR_NAME}"'
DEFAULT_CATEGORY_NAME = "object"
POLYGON_TOLERANCE_PX = 1.2  # For the simplification of contours, at twice the crop's resolution.
# Version 0.1.0 staged the crops in a hidden directory, which a stopped export left behind.
LEGACY_STAGING_DIRECTORY = re.compile(r"\.partial-[a-z0-9_]{8}")


def write_coco(output_directory: Path, objects: list[ObjectRecord], source: ExportSource) -> None:
    """Replace an earlier export in `output_directory`. Only the images that its annotation file lists are deleted.

    The crops are spooled in a file without a name, so a stopped export leaves no hidden copy of them.
    """
    annotation_path = output_directory / "annotations/instances_default.json"
    image_directory = output_directory / "images/default"
    check_output_path(annotation_path, COCO_FILE_SIGNATURE)
    _remove_legacy_staging_directories(output_directory)
    with tempfile.TemporaryFile(dir=output_directory) as spool_file, ZipFile(spool_file, "w") as archive:
        content = _spool_crops(archive, objects, source)
        previous_names = _read_image_names(annotation_path)
        for name in archive.namelist():
            if name not in previous_names and os.path.lexists(image_directory / name):
                raise InputError(
                    f"{image_directory / name} is not from an earlier run of this command; move it, or write elsewhere"
                )
        # Without `images` the file is no valid data set, but it lets the next export remove this one's images.
        _write_annotation_file(annotation_path, {"incomplete_images": sorted(previous_names.union(archive.namelist()))})
        for name in previous_names:
            (image_directory / name).unlink(missing_ok=True)
        image_directory.mkdir(parents=True, exist_ok=True)
        archive.extractall(image_directory)
    _write_annotation_file(annotation_path, content)


def _read_image_names(annotation_path: Path) -> set[str]:
    """Return the file names of the images that an earlier export wrote, whether or not it completed."""
    if not annotation_path.exists() or not annotation_path.stat().st_size:
        return set()
    try:
        content = json.loads(annotation_path.read_bytes())
        names = [image["file_name"] for image in content.get("images", [])]
        names += content.get("incomplete_images", [])
        foreign_names = [name for name in names if not CROP_FILE_PATTERN.fullmatch(name)]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{annotation_path} was edited ({error!r}); move it, or write elsewhere") from error
    if foreign_names:
        raise InputError(f"{annotation_path} was edited to list {foreign_names[0]}; move it, or write elsewhere")
    return set(names)


def _remove_legacy_staging_directories(output_directory: Path) -> None:
    for path in output_directory.iterdir():
        if LEGACY_STAGING_DIRECTORY.fullmatch(path.name) and path.is_dir() and not path.is_symlink():
            names = [entry.name for entry in path.iterdir()]
            if names and all(map(CROP_FILE_PATTERN.fullmatch, names)):
                shutil.rmtree(path)


def _spool_crops(archive: ZipFile, objects: list[ObjectRecord], source: ExportSource) -> JsonObject:
    """Add the crops to `archive`, and return the content of their annotation file."""
    category_names = sorted({_get_category_name(record) for record in objects})
    category_ids = {name: category_id for category_id, name in enumerate(category_names, 1)}
    images: list[JsonObject] = []
    annotations = []
    for record in objects:
        for crop in source.read_crops(record, MAX_VIEW_COUNT):
            polygons = _trace_polygons(crop.mask)
            if not polygons:
                continue
            archive.writestr(crop.file_name, crop.jpeg)
            image_id = len(images) + 1
            height, width = crop.mask.shape
            images.append({"id": image_id, "file_name": crop.file_name, "width": width, "height": height})
            annotations.append(
                {
                    "id": image_id,
                    "image_id": image_id,
                    "category_id": category_ids[_get_category_name(record)],
                    "segmentation": polygons,
                    "bbox": list(cv2.boundingRect(crop.mask)),
                    "area": cv2.countNonZero(crop.mask),
                    "iscrowd": 0,
                    "attributes": {"object": record["id"]},
                }
            )
    categories = [{"id": category_id, "name": name, "supercategory": ""} for name, category_id in category_ids.items()]
    return {"licenses": [], "categories": categories, "images": images, "annotations": annotations}


def _get_category_name(record: ObjectRecord) -> str:
    return record["name"] or DEFAULT_CATEGORY_NAME


def _write_annotation_file(path: Path, content: JsonObject) -> None:
    with write_atomically(path, COCO_FILE_SIGNATURE) as staged_path:
        staged_path.write_text(json.dumps({"info": {"description": GENERATOR_NAME}} | content) + "\n")


def _trace_polygons(mask: GreyImage) -> list[list[float]]:
    """Return the outer contours of `mask` as lists x0, y0, x1, y1, ... in pixels, largest first.

    Polygons cannot have holes, but Label Studio does not read run-length masks.
    """
    # Contours run through the centres of the outermost pixels. At twice the size, that is near those pixels' edges.
    upscaled_mask = cv2.resize(mask, None, fx=2, fy=2, interpolation=cv2.INTER_NEAREST)
    contours = cv2.findContours(upscaled_mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    polygons = []
    for contour in sorted(contours, key=cv2.contourArea, reverse=True):
        vertices = cv2.approxPolyDP(contour, POLYGON_TOLERANCE_PX, True)
        if len(vertices) >= 3:
            polygons.append(((vertices + 0.5) / 2).ravel().tolist())
    return polygons
