"""Reads CVAT's XML format, for images and for video."""

from collections import defaultdict
from functools import partial
from xml.etree.ElementTree import Element

import cv2
import numpy as np

from kod_proposals.core.array_types import GreyImage
from kod_proposals.datasets.image_labels import (
    ImageLabels,
    ObjectAnnotation,
    build_image_labels,
    check_pixel_count,
    compute_bounding_box,
    get_unique_image_name,
)

SHAPE_TAGS = ("box", "polygon", "ellipse", "mask")
ELLIPSE_STEP_DEG = 10  # Between the vertices of the polygon that approximates an ellipse.


def read_cvat(root: Element) -> dict[str, ImageLabels]:
    """Return the labels by image name. A video's frames are named `frame_000000`, `frame_000001`, and so on."""
    return _read_images(root) | _read_tracks(root)


def _read_images(root: Element) -> dict[str, ImageLabels]:
    labels_by_image: dict[str, ImageLabels] = {}
    for image in root.findall("image"):
        image_size = int(image.attrib["width"]), int(image.attrib["height"])
        shapes = [element for element in image if element.tag in SHAPE_TAGS]
        annotations = [_parse_shape(shape, shape.attrib["label"], image_size) for shape in shapes]
        image_name = get_unique_image_name(image.attrib["name"], labels_by_image)
        labels_by_image[image_name] = build_image_labels(annotations)
    return labels_by_image


def _read_tracks(root: Element) -> dict[str, ImageLabels]:
    image_size = int(root.findtext(".//original_size/width", "0")), int(root.findtext(".//original_size/height", "0"))
    annotations_by_frame = defaultdict(list)
    for track in root.findall("track"):
        for element in track:
            if element.tag in SHAPE_TAGS and element.get("outside") != "1":
                frame = int(element.attrib["frame"])
                annotations_by_frame[frame].append(_parse_shape(element, track.attrib["id"], image_size))
    return {
        f"frame_{frame:06d}": build_image_labels(annotations) for frame, annotations in annotations_by_frame.items()
    }


def _parse_shape(shape: Element, name: str, image_size: tuple[int, int]) -> ObjectAnnotation:
    if shape.tag == "mask":
        box = _get_floats(shape, "left", "top", "width", "height")
        run_lengths = [int(run_length) for run_length in shape.attrib["rle"].split(",")]
        decode_mask = partial(_decode_rle, box, run_lengths, image_size)
        return ObjectAnnotation(name, box, decode_mask=decode_mask, area_px=sum(run_lengths[1::2]))
    if shape.tag == "polygon":
        points = np.array([point.split(",") for point in shape.attrib["points"].split(";")], float)
        return ObjectAnnotation(name, compute_bounding_box(points), (points,))
    rotation_deg = float(shape.get("rotation", 0))
    if shape.tag == "ellipse":
        x, y, radius_x, radius_y = map(round, _get_floats(shape, "cx", "cy", "rx", "ry"))
        vertices = cv2.ellipse2Poly((x, y), (radius_x, radius_y), round(rotation_deg), 0, 360, ELLIPSE_STEP_DEG)
        points = vertices.astype(float)
        return ObjectAnnotation(name, compute_bounding_box(points), (points,))
    left, top, right, bottom = _get_floats(shape, "xtl", "ytl", "xbr", "ybr")
    box = [left, top, right - left, bottom - top]
    if rotation_deg:
        centre = (left + right) / 2, (top + bottom) / 2
        box = compute_bounding_box(cv2.boxPoints((centre, box[2:], rotation_deg)))
    return ObjectAnnotation(name, box)


def _get_floats(element: Element, *attribute_names: str) -> list[float]:
    return [float(element.attrib[name]) for name in attribute_names]


def _decode_rle(box: list[float], run_lengths: list[int], image_size: tuple[int, int]) -> GreyImage:
    """Return a mask of the entire image. The runs cover `box` in row-major order, and start with background."""
    image_width, image_height = image_size
    check_pixel_count(image_width, image_height)
    x, y, width, height = map(int, box)
    if sum(run_lengths) != width * height or x + width > image_width or y + height > image_height:
        raise ValueError(
            f"its runs do not fill its box: they cover {sum(run_lengths)} pixels, "
            f"and the box is {[x, y, width, height]} in an image of {image_width}x{image_height}"
        )
    run_values = np.arange(len(run_lengths)) % 2
    mask = np.zeros((image_height, image_width), np.uint8)
    mask[y : y + height, x : x + width] = np.repeat(run_values, run_lengths).reshape(height, width)
    return mask
