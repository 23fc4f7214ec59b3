"""Looks up camera poses in tf and in an odometry or pose topic. Accepts messages from rclpy and from bags.

It is written by hand because `tf2_ros` needs ROS, and bags must be readable without ROS.
"""

from typing import Any, NamedTuple

import numpy as np

from kod_proposals.codecs.ros_messages import get_stamp_ns
from kod_proposals.core.array_types import Matrix4
from kod_proposals.geometry import CameraPose
from kod_proposals.sensing.transform_history import RigidTransform, TransformHistory, make_rigid_transform, to_matrix

# The frame ids of REP 105.
MAP_FRAME_ID = "map"
ODOMETRY_FRAME_ID = "odom"
BASE_FRAME_ID = "base_link"
FIXED_FRAME_IDS = (MAP_FRAME_ID, ODOMETRY_FRAME_ID, "world", "earth")  # They do not move with the robot.
BASE_FRAME_SUFFIXES = ("base_footprint", BASE_FRAME_ID)
MAX_TF_FRAME_COUNT = 500


class PoseLookup(NamedTuple):
    """The result of `TransformBuffer.look_up_pose`."""

    pose: CameraPose | None
    is_final: bool = False  # Later transforms cannot refine the pose.
    problem: str = ""  # Why there is no pose, or why it is not in the map.


class _MissingLinkError(Exception):
    """The tree does not connect two frames at the requested stamp."""


class _Sampler:
    """Samples links at one stamp, and records whether later samples could change any result."""

    def __init__(self, stamp_ns: int) -> None:
        self._stamp_ns = stamp_ns
        self.is_final = True

    def sample_link(self, link: TransformHistory, child_id: str) -> Matrix4:
        """Return the transform from `child_id` to its parent."""
        if _is_piecewise_constant(link, child_id):
            return to_matrix(link.get_latest(self._stamp_ns))
        return self.interpolate_link(link, child_id)

    def interpolate_link(self, link: TransformHistory, child_id: str) -> Matrix4:
        """Return the transform from `child_id` to its parent, which must have samples near the stamp."""
        transform = link.interpolate_at(self._stamp_ns)
        if transform is None:
            raise _MissingLinkError(f"'{link.parent_frame_id}' -> '{child_id}' is not known at the images' stamps")
        if not link.covers_stamp(self._stamp_ns):
            self.is_final = False
        return to_matrix(transform)


class TransformBuffer:
    """A bounded buffer of the transform tree. No call blocks, and invalid transforms are ignored.

    The pose topic is used if tf does not contain the camera's motion, or always with `prefer_pose_topic`.
    """

    def __init__(self, prefer_pose_topic: bool = False) -> None:
        self.has_map = False  # Some transform has named the map frame.
        self._prefer_pose_topic = prefer_pose_topic
        self._links_by_child: dict[str, TransformHistory] = {}
        self._pose_history: TransformHistory | None = None  # From the pose topic, or from a trajectory.
        self._pose_child_id = ""
        self._last_invalid_link = ""

    def add_tf_message(self, message: Any, static: bool = False) -> None:
        """Add a TFMessage. `static` is true for one from /tf_static."""
        for stamped in message.transforms:
            parent_id = _normalise_frame_id(stamped.header.frame_id)
            child_id = _normalise_frame_id(stamped.child_frame_id)
            transform = self._accept_link(
                stamped.transform.translation, stamped.transform.rotation, parent_id, child_id
            )
            if transform is None or not child_id:
                continue
            link = self._links_by_child.get(child_id)
            if link is None and len(self._links_by_child) >= MAX_TF_FRAME_COUNT:
                continue
            if link is None or link.parent_frame_id != parent_id or link.is_static != static:
                link = TransformHistory(parent_id, static)
                self._links_by_child[child_id] = link
            link.add_sample(get_stamp_ns(stamped), transform)

    def add_pose_message(self, message: Any) -> None:
        """Add an Odometry, a PoseStamped or a PoseWithCovarianceStamped."""
        parent_id = _normalise_frame_id(message.header.frame_id) or ODOMETRY_FRAME_ID
        child_id = _normalise_frame_id(getattr(message, "child_frame_id", ""))
        pose = getattr(message.pose, "pose", message.pose)
        transform = self._accept_link(pose.position, pose.orientation, parent_id, child_id or "the robot")
        if transform is None:
            return
        history = self._pose_history
        if history is None or history.parent_frame_id != parent_id or self._pose_child_id != child_id:
            history = TransformHistory(parent_id)
            self._pose_history = history
            self._pose_child_id = child_id
        history.add_sample(get_stamp_ns(message), transform)

    def set_trajectory(self, trajectory: TransformHistory) -> None:
        """Use the complete `trajectory` of the camera's optical frame instead of a pose topic."""
        self._pose_history = trajectory
        self._pose_child_id = ""

    def look_up_pose(self, frame_id: str, stamp_ns: int) -> PoseLookup:
        """Return the pose of `frame_id` in the map or, if that is not connected, in the root of its tree.

        If no transform was ever added, the result has neither a pose nor a problem.
        """
        if not (self._links_by_child or self._pose_history or self._last_invalid_link):
            return PoseLookup(None)
        sampler = _Sampler(stamp_ns)
        try:
            pose = self._compute_pose(_normalise_frame_id(frame_id), sampler)
        except _MissingLinkError as error:
            problem = str(error)
            if self._last_invalid_link:
                problem += f"; {self._last_invalid_link} was not a valid transform"
            return PoseLookup(None, False, problem)
        if self.has_map and not pose.is_persistent:
            return PoseLookup(pose, sampler.is_final, f"nothing links '{pose.frame_id}' to '{MAP_FRAME_ID}'")
        return PoseLookup(pose, sampler.is_final)

    def _accept_link(self, position: Any, rotation: Any, parent_id: str, child_id: str) -> RigidTransform | None:
        """Return a link's transform and update `has_map`; or record the link as invalid and return None."""
        values = (position.x, position.y, position.z, rotation.x, rotation.y, rotation.z, rotation.w)
        transform = make_rigid_transform(values)
        if transform is None or not parent_id or parent_id == child_id:
            self._last_invalid_link = f"'{parent_id}' -> '{child_id}'"
            return None
        if MAP_FRAME_ID in (parent_id, child_id):
            self.has_map = True
        return transform

    def _compute_pose(self, camera_id: str, sampler: _Sampler) -> CameraPose:
        # The camera is first located in a reference frame, from which tf leads to the fixed frame.
        if self._pose_history and (self._prefer_pose_topic or not self._is_linked_to_fixed_frame(camera_id)):
            reference_id = self._pose_history.parent_frame_id
            camera_to_reference = self._compute_pose_from_history(self._pose_history, camera_id, sampler)
        elif self._is_linked_to_fixed_frame(camera_id):
            reference_id = camera_id
            camera_to_reference = np.eye(4)
        else:
            root_id = self._find_path_to_root(camera_id)[-1]
            raise _MissingLinkError(f"nothing links '{root_id}' to a fixed frame such as '{ODOMETRY_FRAME_ID}'")
        path = self._find_path_to_root(reference_id)
        is_in_map = self._find_path_to_root(MAP_FRAME_ID)[-1] == path[-1]
        fixed_id = MAP_FRAME_ID if is_in_map else path[-1]
        camera_to_fixed = self._compute_transform(fixed_id, reference_id, sampler) @ camera_to_reference
        base_id = next((frame_id for frame_id in reversed(path) if frame_id.endswith(BASE_FRAME_SUFFIXES)), None)
        base_to_fixed = self._compute_transform(fixed_id, base_id, sampler) if base_id else None
        return CameraPose(fixed_id, camera_to_fixed, fixed_id == MAP_FRAME_ID, base_to_fixed)

    def _find_path_to_root(self, frame_id: str) -> list[str]:
        """Return `frame_id` followed by its ancestors."""
        path = [frame_id]
        while link := self._links_by_child.get(path[-1]):
            if link.parent_frame_id in path:
                raise _MissingLinkError(f"the transforms form a loop through '{link.parent_frame_id}'")
            path.append(link.parent_frame_id)
        return path

    def _is_linked_to_fixed_frame(self, frame_id: str) -> bool:
        """Return False for a camera's own rigid tree, whose root moves with the camera."""
        *child_ids, root_id = self._find_path_to_root(frame_id)
        return _is_fixed_frame(root_id) or any(self._links_by_child[child_id].has_moved for child_id in child_ids)

    def _compute_pose_from_history(self, history: TransformHistory, camera_id: str, sampler: _Sampler) -> Matrix4:
        """Return the transform from `camera_id` to the parent frame of `history`."""
        path = self._find_path_to_root(camera_id)
        # Of the pose messages, only Odometry names its child frame.
        body_id = self._pose_child_id or (BASE_FRAME_ID if BASE_FRAME_ID in path else path[-1])
        camera_to_body = self._compute_transform(body_id, camera_id, sampler)
        return sampler.interpolate_link(history, body_id or "the camera") @ camera_to_body

    def _compute_transform(self, target_id: str, source_id: str, sampler: _Sampler) -> Matrix4:
        """Return the transform from `source_id` to `target_id`, through their lowest common ancestor."""
        source_path = self._find_path_to_root(source_id)
        target_path = self._find_path_to_root(target_id)
        if source_path[-1] != target_path[-1]:
            raise _MissingLinkError(f"nothing links '{source_path[-1]}' to '{target_id}'")
        source_branch = [frame_id for frame_id in source_path if frame_id not in target_path]
        target_branch = [frame_id for frame_id in target_path if frame_id not in source_path]
        source_to_ancestor = self._compose_links(source_branch, sampler)
        if not target_branch:
            return source_to_ancestor
        return np.linalg.inv(self._compose_links(target_branch, sampler)) @ source_to_ancestor

    def _compose_links(self, child_ids: list[str], sampler: _Sampler) -> Matrix4:
        """Return the transform from the first of `child_ids` to the parent of the last."""
        matrix: Matrix4 = np.eye(4)
        for child_id in child_ids:
            matrix = sampler.sample_link(self._links_by_child[child_id], child_id) @ matrix
        return matrix


def _is_piecewise_constant(link: TransformHistory, child_id: str) -> bool:
    """Return whether a sample of `link` is valid until the next one, however late that is.

    This holds for a localiser's correction of the odometry, and for a rigid mounting that is republished on /tf.
    """
    is_correction = _is_fixed_frame(child_id)
    is_mounting = not link.has_moved and not _is_fixed_frame(link.parent_frame_id)
    return link.is_static or is_correction or is_mounting


def _is_fixed_frame(frame_id: str) -> bool:
    return frame_id in FIXED_FRAME_IDS or ODOMETRY_FRAME_ID in frame_id


def _normalise_frame_id(frame_id: str) -> str:
    """Remove the leading slash that ROS 1 allows."""
    return frame_id.lstrip("/")
