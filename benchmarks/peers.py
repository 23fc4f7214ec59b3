"""Runs the peer implementations on one thread, and prints JSON. It needs an environment with OpenCV's contrib build.

peers.py search fast|quality IMAGE...   Selective Search's seconds per image, and its proposals
peers.py track KCF|CSRT CLIP.npz        the seconds per frame, and the boxes
peers.py faces DIRECTORY                the boxes that CenterFace detects in each image
"""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np

PROPOSAL_COUNT = 200
FACE_PADDING_PX = 16  # Lets CenterFace detect a face that fills a crop.


def run_selective_search(mode, *image_paths):
    """Return the mean time per image, and the proposals in COCO's result format."""
    times_s = []
    proposals = []
    for path in image_paths:
        image = cv2.imread(path)
        start_s = time.perf_counter()
        search = cv2.ximgproc.segmentation.createSelectiveSearchSegmentation()
        search.setBaseImage(image)
        if mode == "fast":
            search.switchToSelectiveSearchFast()
        else:
            search.switchToSelectiveSearchQuality()
        boxes = search.process()[:PROPOSAL_COUNT].tolist()
        times_s.append(time.perf_counter() - start_s)
        proposals += [{"file_name": Path(path).name, "bbox": box, "score": -rank} for rank, box in enumerate(boxes)]
    return {"seconds": np.mean(times_s), "proposals": proposals}


def run_tracker(tracker_name, clip_path):
    """Return the mean time per frame, and one box for each frame. A failed update repeats the last box."""
    with np.load(clip_path) as arrays:
        images = arrays["images"]
        boxes = [arrays["box"].astype(int).tolist()]
    tracker = getattr(cv2, f"Tracker{tracker_name}").create()
    tracker.init(images[0], boxes[0])
    start_s = time.perf_counter()
    for image in images[1:]:
        is_tracked, box = tracker.update(image)
        boxes.append(list(box) if is_tracked else boxes[-1])
    return {"seconds": (time.perf_counter() - start_s) / (len(images) - 1), "boxes": boxes}


def detect_faces(directory):
    """Return a list of face boxes for each image, in the order of the file names."""
    from deface.centerface import CenterFace

    boxes = []
    for path in sorted(Path(directory).iterdir()):
        image = cv2.copyMakeBorder(cv2.imread(str(path)), *[FACE_PADDING_PX] * 4, cv2.BORDER_CONSTANT)
        corners = CenterFace(backend="opencv")(image[..., ::-1], threshold=0.5)[0][:, :4]
        boxes.append(np.hstack([corners[:, :2] - FACE_PADDING_PX, corners[:, 2:] - corners[:, :2]]).tolist())
    return boxes


COMMANDS: dict[str, Callable] = {"search": run_selective_search, "track": run_tracker, "faces": detect_faces}

if __name__ == "__main__":
    cv2.setNumThreads(1)
    command_name, *arguments = sys.argv[1:]
    print(json.dumps(COMMANDS[command_name](*arguments)))
