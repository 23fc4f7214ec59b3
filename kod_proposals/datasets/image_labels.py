"""The format-independent labels of one image, and the helpers that the format readers share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import PureWindowsPath
from typing import NamedTuple, TypeAlias
from xml.etree import ElementTree

import cv2
import numpy as np

from kod_proposals.core.array_types import BoolArray, Boxes, GreyImage, Indices, IntArray, NumericArray, Points
from kod_proposals.core.boxes import compute_areas, to_boxes
from kod_proposals.errors import InputError

# Smaller objects are not evaluated.
MIN_OBJECT_AREA_PX = 200
MIN_OBJECT_SIDE_PX = 10
MAX_PIXEL_COUNT = 64_000_000  # Of a label image or a mask.
_PARSING_ERRORS = (ValueError, LookupError, OverflowError, TypeError, AttributeError, OSError, ElementTree.ParseError)

ErrorHandler: TypeAlias = Callable[[InputError], None]

LabelImage: TypeAlias = IntArray
"""(H, W) uint16: i + 1 on the pixels of object i, and 0 on the background."""


def _make_empty_label_image(image_shape: tuple[int, int]) -> LabelImage:
    return np.zeros(image_shape, np.uint16)


@dataclass
class ImageLabels:
    """The N labelled objects of one image."""

    boxes: Boxes
    names: list[str]  # In a sequence, an object has the same name in all frames.
    is_evaluated: BoolArray  # (N,): False for small, difficult and crowd objects.
    # Takes the image's height and width. Objects without a mask are omitted.
    rasterise_masks: Callable[[tuple[int, int]], LabelImage] = _make_empty_label_image

    def __post_init__(self) -> None:
        if not np.isfinite(self.boxes).all():
            raise ValueError("a box has a number that is missing or not finite")


class ObjectAnnotation(NamedTuple):
    """One object as a labelling tool stores it. All coordinates are in pixels."""

    name: str
    box: list[float]
    polygons: tuple[Points, ...] = ()
    decode_mask: Callable[[], GreyImage] | None = None  # The mask covers the entire image.
    area_px: float = 0  # 0 selects the area of the box.
    is_ignored: bool = False


def build_image_labels(annotations: list[ObjectAnnotation]) -> ImageLabels:
    """Combine the annotations of one image. Masks are decoded only by `rasterise_masks`."""
    boxes = to_boxes([annotation.box for annotation in annotations])
    annotated_areas = np.array([annotation.area_px for annotation in annotations], float)
    areas = np.where(annotated_areas != 0, annotated_areas, compute_areas(boxes))
    is_ignored = np.array([annotation.is_ignored for annotation in annotations], bool)
    return ImageLabels(
        boxes=boxes,
        names=[annotation.name for annotation in annotations],
        is_evaluated=is_large_enough(boxes, areas) & ~is_ignored,
        # Small objects are drawn last, so that large ones do not cover them.
        rasterise_masks=partial(_rasterise_annotations, annotations, np.argsort(-areas)),
    )


def compute_bounding_box(points: Points) -> list[float]:
    """Return x, y, width and height of the box around `points` (N, 2)."""
    return [*points.min(0), *np.ptp(points, axis=0)]


def is_large_enough(boxes: Boxes, areas_px: NumericArray) -> BoolArray:
    """Return for each object whether it reaches the minimum area and side length for evaluation."""
    return (areas_px >= MIN_OBJECT_AREA_PX) & (boxes[:, 2:].min(1) >= MIN_OBJECT_SIDE_PX)


def check_pixel_count(width: int, height: int) -> None:
    """Raise `ValueError` if an image of this size is empty or exceeds `MAX_PIXEL_COUNT`."""
    if not 0 < width * height <= MAX_PIXEL_COUNT:
        raise ValueError(f"{width}x{height} is outside the limit of {MAX_PIXEL_COUNT // 10**6} million pixels")


def get_unique_image_name(file_name: str, labels_by_image: dict[str, ImageLabels]) -> str:
    """Return the stem of a POSIX or Windows `file_name`. Raises `ValueError` if `labels_by_image` has it already."""
    image_name = PureWindowsPath(file_name).stem
    if image_name in labels_by_image:
        raise ValueError(f"two images are named {image_name}")
    return image_name


def raise_error(error: InputError) -> None:
    """Raise `error`. This is the default `ErrorHandler`."""
    raise error


@contextmanager
def translate_label_errors(source: object, on_error: ErrorHandler = raise_error) -> Iterator[None]:
    """Convert the exceptions of parsing a malformed file to an `InputError` that names `source`, for `on_error`."""
    try:
        yield
    except InputError as error:
        on_error(error)
    except KeyError as error:
        on_error(InputError(f"{source} lacks the entry {error}"))
    except _PARSING_ERRORS as error:
        on_error(InputError(f"{source} cannot be read as labels: {error}"))


def _rasterise_annotations(
    annotations: list[ObjectAnnotation], draw_order: Indices, image_shape: tuple[int, int]
) -> LabelImage:
    label_image = _make_empty_label_image(image_shape)
    for index in draw_order.tolist():
        annotation = annotations[index]
        for polygon in annotation.polygons:
            cv2.fillPoly(label_image, [polygon.astype(np.int32)], (index + 1,))
        if annotation.decode_mask:
            with translate_label_errors(f"the mask of '{annotation.name}'"):
                mask = cv2.resize(annotation.decode_mask(), image_shape[::-1], interpolation=cv2.INTER_NEAREST)
                label_image[mask > 0] = index + 1
    return label_image
