"""Reads PASCAL VOC XML: one file for each image."""

from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from kod_proposals.core.boxes import to_boxes
from kod_proposals.datasets.image_labels import ImageLabels


def read_voc(path: Path) -> ImageLabels:
    """Return the labels of one image. An object's name is its `trackid`, or else its `name`."""
    root = ElementTree.parse(path).getroot()
    if root.tag == "annotations":
        raise ValueError("it is CVAT's XML for many images: give the file itself")
    elements = root.findall("object")
    boxes = to_boxes([_read_corners(element) for element in elements])
    boxes[:, :2] -= 1  # VOC counts pixels from 1 and includes both ends.
    boxes[:, 2:] -= boxes[:, :2]
    names = [element.findtext("trackid", element.findtext("name", "")).strip() for element in elements]
    is_evaluated = np.array([element.findtext("difficult", "").strip() != "1" for element in elements], bool)
    return ImageLabels(boxes, names, is_evaluated)


def _read_corners(element: ElementTree.Element) -> list[float]:
    # The default text makes the `ValueError` of `float` name the missing tag.
    return [float(element.findtext(f"bndbox/{tag}", f"no {tag}")) for tag in ("xmin", "ymin", "xmax", "ymax")]
