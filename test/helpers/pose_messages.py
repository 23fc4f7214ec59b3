"""Builds TF, pose and odometry messages."""

import numpy as np
from scipy.spatial.transform import Rotation

from kod_proposals.io.bag.writer import make_header, make_message, make_transform_message, make_translation_and_rotation

NS_PER_SECOND = 10**9


def make_transform(x, y=0, z=0, yaw=0):
    """Return a (4, 4) rigid transform from a translation in metres and a rotation about z in radians."""
    matrix = np.eye(4)
    matrix[:3, :3] = Rotation.from_euler("z", yaw).as_matrix()
    matrix[:3, 3] = (x, y, z)
    return matrix


def make_tf_message(time_s, *links):
    """Return a TFMessage with one transform for each (parent frame, child frame, matrix) of `links`."""
    stamp_ns = round(time_s * NS_PER_SECOND)
    return make_message("tf2_msgs/TFMessage", [make_transform_message(stamp_ns, *link) for link in links])


def make_pose_message(message_type, time_s, parent_frame_id, matrix):
    """Return a message whose `message_type` is PoseStamped, PoseWithCovarianceStamped or Odometry."""
    header = make_header(round(time_s * NS_PER_SECOND), parent_frame_id)
    pose = make_message("geometry_msgs/Pose", *make_translation_and_rotation("Point", matrix))
    if message_type == "PoseStamped":
        return make_message("geometry_msgs/PoseStamped", header, pose)
    pose_with_covariance = make_message("geometry_msgs/PoseWithCovariance", pose, np.zeros(36))
    if message_type != "Odometry":
        return make_message(f"geometry_msgs/{message_type}", header, pose_with_covariance)
    zero_vector = make_message("geometry_msgs/Vector3", 0, 0, 0)
    twist = make_message("geometry_msgs/Twist", zero_vector, zero_vector)
    twist_with_covariance = make_message("geometry_msgs/TwistWithCovariance", twist, np.zeros(36))
    return make_message("nav_msgs/Odometry", header, "base_link", pose_with_covariance, twist_with_covariance)
