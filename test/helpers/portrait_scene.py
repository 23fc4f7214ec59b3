"""A shelf scene with a person between the cartons."""

import cv2
import numpy as np
from skimage import data

from helpers.shelf_scenes import CAMERA_Y_PX, FRAME_RATE_HZ, make_carton_image, make_wall_image, paste_on_shelf
from kod_proposals.io.recording import Shot

PORTRAIT_IMAGE = cv2.resize(cv2.cvtColor(data.astronaut(), cv2.COLOR_RGB2BGR)[:400, 60:380], (200, 250))
FACE_BOX = np.array([70.0, 45, 60, 70])  # In the pixels of PORTRAIT_IMAGE.


def make_carton_scene():
    """Return a world image with three cartons, and their boxes in it."""
    world = make_wall_image(700)
    boxes = [paste_on_shelf(world, make_carton_image(30 + index), x) for index, x in enumerate((40, 160, 520))]
    return world, boxes


def render_static_frames(get_world_image, duration_s):
    """Return (input frame, box offset) pairs like those of `render_frames`, but from a static, noiseless camera."""
    frames = []
    for frame_number in range(duration_s * FRAME_RATE_HZ):
        image = get_world_image(frame_number)[CAMERA_Y_PX:-CAMERA_Y_PX, :640].copy()
        shot = Shot(image, frame_number * 10**9 // FRAME_RATE_HZ)
        frames.append((shot, np.array([0, -CAMERA_Y_PX, 0, 0])))
    return frames


def make_portrait_scene():
    """Return 3 s of (input frame, box offset) pairs, the cartons' world boxes, and the face's box in the frames."""
    world, boxes = make_carton_scene()
    x, y = paste_on_shelf(world, PORTRAIT_IMAGE, 290)[:2]
    face_box = FACE_BOX + np.array([x, y - CAMERA_Y_PX, 0, 0])
    return render_static_frames(lambda _: world, 3), boxes, face_box
