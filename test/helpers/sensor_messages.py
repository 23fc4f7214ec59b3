"""Small colour, depth and calibration messages for a camera whose frame id is "eye"."""

import numpy as np

from helpers.pose_messages import NS_PER_SECOND, make_tf_message, make_transform
from kod_proposals.demo.scene import CAMERA_MODEL
from kod_proposals.geometry import CameraModel
from kod_proposals.io.bag.writer import make_camera_info_message, make_header, make_image_message

BLACK_IMAGE = np.zeros((24, 32, 3), np.uint8)
FRAME_INTERVAL_NS = NS_PER_SECOND // 10
MOUNTING_TF_MESSAGE = make_tf_message(0, ("base_link", "eye", make_transform(0, 0, 1)))
WIDESCREEN_CAMERA_MODEL = CameraModel((720, 1280), CAMERA_MODEL.camera_matrix, CAMERA_MODEL.distortion)


def make_colour_message(stamp_ns, frame_id="eye", encoding="bgr8"):
    pixels = BLACK_IMAGE[..., 0] if encoding == "mono8" else BLACK_IMAGE
    return make_image_message(make_header(stamp_ns, frame_id), pixels, encoding)


def make_depth_message(stamp_ns, depth_mm, frame_id="eye"):
    return make_image_message(make_header(stamp_ns, frame_id), np.full((12, 16), depth_mm, np.uint16), "16UC1")


def make_camera_info(camera_model=CAMERA_MODEL, frame_id="eye"):
    return make_camera_info_message(make_header(0, frame_id), camera_model)
