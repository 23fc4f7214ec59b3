"""Conversions between the stages' data and ROS messages.

Rows are sent as flat arrays, which are cheap to serialise in Python.
"""

import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from builtin_interfaces.msg import Time
from cv_bridge import CvBridge
from geometry_msgs.msg import Point, PoseStamped, Quaternion, Vector3
from numpy.typing import ArrayLike, NDArray
from sensor_msgs.msg import CompressedImage, Image
from std_msgs.msg import Header
from vision_msgs.msg import Detection2D, Detection2DArray, Detection3D, ObjectHypothesisWithPose

import kod_proposals.msg as msg
from kod_proposals.core.array_types import BgrImage, Boxes, DepthImage, Masks
from kod_proposals.core.boxes import to_boxes
from kod_proposals.core.images import MAX_IMAGE_SIDE_PX
from kod_proposals.core.struct_of_arrays import StructOfArrays
from kod_proposals.errors import InputError
from kod_proposals.geometry import Location
from kod_proposals.inventory.records import Answer, CandidateRecord, Event
from kod_proposals.masks import MASK_SIZE
from kod_proposals.networks.model import ModelInfo, parse_thresholds
from kod_proposals.observation.views import View
from kod_proposals.proposing.proposals import EMBEDDING_DIM, Proposals
from kod_proposals.tracking.tracks import APPEARANCE_DIM, FEATURES, REGION_FEATURE_NAMES, Tracks

CV_BRIDGE = CvBridge()
UNKNOWN_CLASS_ID = "unknown"
MAX_BOX_COORDINATE_PX = 2 * MAX_IMAGE_SIDE_PX
MAX_FEATURE_MAGNITUDE = 100


def to_time_message(stamp_ns: int) -> Time:
    """Convert nanoseconds to a `Time`."""
    return Time(sec=stamp_ns // 10**9, nanosec=stamp_ns % 10**9)


def to_header(stamp_ns: int, frame_id: str) -> Header:
    """Build a `Header` from a stamp in nanoseconds."""
    return Header(stamp=to_time_message(stamp_ns), frame_id=frame_id)


def to_point(xyz: ArrayLike) -> Point:
    """Convert three numbers to a `Point`."""
    x, y, z = np.asarray(xyz, float).tolist()
    return Point(x=x, y=y, z=z)


def to_vector3(xyz: ArrayLike) -> Vector3:
    """Convert three numbers to a `Vector3`."""
    x, y, z = np.asarray(xyz, float).tolist()
    return Vector3(x=x, y=y, z=z)


def write_array_field(field: Any, values: ArrayLike) -> None:
    """Replace the contents of a message's `array.array` field with the flattened `values`."""
    del field[:]
    field.frombytes(np.asarray(values, field.typecode).tobytes())


def write_array_fields(message: Any, rows: StructOfArrays) -> None:
    """Write each column of `rows` to the message field of the same name. Masks are packed to bits."""
    for name, column in vars(rows).items():
        write_array_field(getattr(message, name), np.packbits(column) if name == "masks" else column)


def read_array_field(message: Any, name: str, *shape: int) -> NDArray[Any]:
    """Return the field `name` in its own dtype. Raise `InputError` unless it is finite and fits `shape`."""
    values = np.array(getattr(message, name))
    expected_size = math.prod(shape)
    if values.size != expected_size:
        raise InputError(f"{type(message).__name__}.{name} has {values.size} values; expected {expected_size}")
    if not np.isfinite(values).all():
        raise InputError(f"{type(message).__name__}.{name} has values that are not finite")
    return values.reshape(shape)


def _check_boxes(boxes: Boxes, message: object) -> None:
    is_valid = (boxes[:, 2:] > 0).all(axis=1) & (np.abs(boxes) <= MAX_BOX_COORDINATE_PX).all(axis=1)
    if not is_valid.all():
        raise InputError(
            f"a {type(message).__name__} message has the box {boxes[~is_valid][0].tolist()}; its size must be "
            f"positive, and no value may exceed {MAX_BOX_COORDINATE_PX} px in magnitude"
        )


def read_boxes(message: Any, row_count: int) -> Boxes:
    """Return the validated field `boxes` as a (row_count, 4) array."""
    boxes = read_array_field(message, "boxes", row_count, 4)
    _check_boxes(boxes, message)
    return boxes


def _read_masks(message: msg.Proposals | msg.Tracks, row_count: int) -> Masks:
    packed_masks = read_array_field(message, "masks", row_count, MASK_SIZE, MASK_SIZE // 8)
    return np.unpackbits(packed_masks, axis=2).view(bool)


def read_proposals(message: msg.Proposals) -> Proposals:
    """Validate and convert a `Proposals` message. Boxes stay in the pixels of the camera image."""
    row_count = len(message.scores)
    masks = _read_masks(message, row_count)
    boxes = read_boxes(message, row_count)
    embeddings = read_array_field(message, "embeddings", row_count, EMBEDDING_DIM).clip(-1, 1)
    scores = read_array_field(message, "scores", row_count).clip(0, 1)
    return Proposals(boxes, scores, masks, embeddings)


def read_tracks(message: msg.Tracks) -> Tracks:
    """Validate and convert a `Tracks` message, apart from its scores."""
    row_count = len(message.ids)
    features = read_array_field(message, "features", row_count, len(FEATURES))
    appearances = read_array_field(message, "appearances", row_count, APPEARANCE_DIM).clip(-1, 1)
    if features[:, len(REGION_FEATURE_NAMES) :].min(initial=0) < 0:
        names = ", ".join(FEATURES[len(REGION_FEATURE_NAMES) :])
        raise InputError(f"Tracks.features has a negative value for one of {names}")
    if np.abs(features).max(initial=0) > MAX_FEATURE_MAGNITUDE:
        raise InputError(f"Tracks.features has a value whose magnitude exceeds {MAX_FEATURE_MAGNITUDE}")
    if len(set(message.ids)) < row_count:
        raise InputError("Tracks.ids contains a duplicate")
    is_proposed = read_array_field(message, "proposed", row_count) > 0
    track_ids = read_array_field(message, "ids", row_count)
    masks = _read_masks(message, row_count)
    return Tracks(track_ids, read_boxes(message, row_count), masks, features, appearances, is_proposed)


def to_model_message(model: ModelInfo) -> msg.Model:
    """Convert a model's name and similarity thresholds to a message."""
    return msg.Model(name=model.name, calibration=json.dumps(vars(model.thresholds)))


def read_model_info(message: msg.Model) -> ModelInfo:
    """Convert a `Model` message. Thresholds that it omits get their defaults."""
    return ModelInfo(message.name, parse_thresholds(message.calibration or "{}", "the proposer's model"))


def read_detections(message: Detection2DArray) -> Proposals:
    """Convert detections to proposals, each with its highest score. A detection without results gets a score of 1."""
    centred_boxes = []
    scores = []
    for detection in message.detections:
        bbox = detection.bbox
        centred_boxes.append((bbox.center.position.x, bbox.center.position.y, bbox.size_x, bbox.size_y))
        scores.append(max((result.hypothesis.score for result in detection.results), default=1))
    boxes = to_boxes(centred_boxes)
    boxes[:, :2] -= boxes[:, 2:] / 2
    _check_boxes(boxes, message)
    return Proposals.from_boxes(boxes, np.nan_to_num(scores).clip(0, 1))


def to_key_frame_message(frame_info: msg.FrameInfo, image: Image | CompressedImage) -> msg.KeyFrame:
    """Wrap an image message of either type in a `KeyFrame`."""
    if isinstance(image, CompressedImage):
        return msg.KeyFrame(frame=frame_info, compressed=image)
    return msg.KeyFrame(frame=frame_info, image=image)


def get_key_frame_image(key_frame: msg.KeyFrame) -> Image | CompressedImage:
    """Return whichever of the two image fields is set."""
    return key_frame.compressed if len(key_frame.compressed.data) else key_frame.image


def to_image_message(pixels: BgrImage, header: Header) -> Image:
    """Convert an image to a `bgr8` message."""
    message = CV_BRIDGE.cv2_to_imgmsg(pixels, "bgr8")
    message.header = header
    return message


def to_depth_message(depth: DepthImage, header: Header) -> Image:
    """Convert a depth image to a `16UC1` or `32FC1` message in native byte order."""
    message = CV_BRIDGE.cv2_to_imgmsg(depth.astype(depth.dtype.newbyteorder("=")))
    message.header = header
    return message


def get_view_header(view: View) -> Header:
    """Return the header of the frame that `view` was cropped from."""
    return to_header(view.stamp, view.camera_location.frame_id)


def _to_hypothesis(score: float, answer: Answer | None) -> ObjectHypothesisWithPose:
    result = ObjectHypothesisWithPose()
    result.hypothesis.class_id = answer.name if answer else UNKNOWN_CLASS_ID
    result.hypothesis.score = answer.confidence if answer else score
    return result


def to_detection_2d(
    header: Header, candidate_id: int, box: Sequence[float], score: float, answer: Answer | None
) -> Detection2D:
    """Convert a candidate's box (x, y, width, height in pixels). The confidence of `answer` replaces `score`."""
    x, y, width, height = box
    message = Detection2D(header=header, id=str(candidate_id), results=[_to_hypothesis(score, answer)])
    message.bbox.center.position.x = x + width / 2
    message.bbox.center.position.y = y + height / 2
    message.bbox.size_x = width
    message.bbox.size_y = height
    return message


def to_detection_3d(
    header: Header, record: CandidateRecord, position: Sequence[float], size: Sequence[float]
) -> Detection3D:
    """Convert a candidate with its `position` and `size`, in metres in the frame of `header`."""
    message = Detection3D(header=header, id=str(record.id), results=[_to_hypothesis(record.score, record.answer)])
    centre = to_point(position)
    message.results[0].pose.pose.position = centre
    message.bbox.center.position = centre
    message.bbox.size = to_vector3(size)
    return message


def to_location_message(location: Location | None) -> msg.Location:
    """Convert a location in the fixed frame. None becomes a message with an empty `frame_id`."""
    if location is None:
        return msg.Location()
    frame_id, position, size, error = location
    return msg.Location(frame_id=frame_id, position=to_point(position), size=to_vector3(size), error=float(error))


def to_goal_message(frame_id: str, goal: Sequence[float]) -> PoseStamped:
    """Convert x, y, z in metres and yaw in radians. The stamp is zero, which tf interprets as the latest transform."""
    x, y, z, yaw = goal
    message = PoseStamped(header=Header(frame_id=frame_id))
    message.pose.position = to_point((x, y, z))
    message.pose.orientation = Quaternion(z=math.sin(yaw / 2), w=math.cos(yaw / 2))
    return message


def to_crop_message(candidate_id: int, view: View) -> msg.Crop:
    """Convert a view, with its JPEG, its mask and its location in the camera frame."""
    message = msg.Crop(id=candidate_id, box=view.box, crop_box=view.crop_box, view=view.key, camera=view.camera)
    message.bearing = view.camera_location.bearing or []
    message.position = view.camera_location.position or []
    message.size = view.camera_location.size or []
    message.mask = CV_BRIDGE.cv2_to_compressed_imgmsg(view.rasterise_mask(), "png")
    message.image.format = "jpeg"
    message.image.data.frombytes(view.jpeg)  # Already encoded; encoding it again would lose detail.
    message.image.header = message.mask.header = get_view_header(view)
    return message


def to_event_message(header: Header, event: Event, fixed_frame: str) -> msg.Event:
    """Convert an event. The positions of a change are in the frame `fixed_frame`."""
    message = msg.Event(header=header, event=event.event.value, id=event.id, score=event.score, into=event.into or 0)
    if event.crop:
        message.crop = to_crop_message(event.id, event.crop)
    if event.change:
        message.fixed_frame = fixed_frame
        message.from_position = event.change.origin or []
        message.to_position = event.change.destination or []
    return message
