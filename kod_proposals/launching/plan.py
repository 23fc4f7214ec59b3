"""Plans which processes a launch starts, and their arguments.

`ros2 launch` imports this module with the system's Python, so it needs neither ROS nor the package's requirements.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple, TypeAlias

from kod_proposals.core.paths import PRESETS_DIRECTORY
from kod_proposals.errors import InputError
from kod_proposals.launching.names import derive_camera_names, join_namespace, parse_camera_names, split_comma_list
from kod_proposals.parameters import Parameters
from kod_proposals.presets import load_parameters

CAMERA_NODE_NAMES = ("proposer", "tracker", "scorer")
NODE_NAMES = (*CAMERA_NODE_NAMES, "consolidator")
EXIT_CODE_START_FAILED = 1
EXIT_CODE_CRASHED = 70  # The node failed after it had started.
IMAGE_TRANSPORTS = ("compressed", "ffmpeg", "foxglove", "zstd")  # Sub-topics of image_transport.
EXIT_WITH_PARENT_PREFIX = ("setpriv", "--pdeathsig", "TERM")  # Ends a node when its launch process is killed.
PRIVATE_TF_REMAPPINGS = {"/tf": "tf", "/tf_static": "tf_static"}  # Keeps a replay's poses out of a running robot's tf.
RECOGNISER_PARAMETER_NAMES = ("url", "model", "vocabulary")

LaunchArguments: TypeAlias = Mapping[str, str]
"""The value of every argument that a launch file declares, by name."""


class CameraConfig(NamedTuple):
    """A camera and its topics. An empty topic is not remapped."""

    name: str = ""  # The sub-namespace of its nodes. Empty for a robot's only camera.
    image: str = ""
    camera_info: str = ""
    depth: str = ""


class ProcessSpec(NamedTuple):
    """A ROS executable to start, with its namespace and arguments."""

    executable: str
    namespace: str
    ros_arguments: list[str]
    arguments: Sequence[str] = ()
    package: str = "kod_proposals"


def plan_pipeline_nodes(
    cameras: Sequence[CameraConfig],
    namespace: str,
    preset: str,
    overrides: Iterable[str] = (),
    node_names: Sequence[str] = NODE_NAMES,
    remappings: Mapping[str, str] = {},
    use_sim_time: bool = False,
) -> list[ProcessSpec]:
    """Plan a proposer, a tracker and a scorer for each camera, and one consolidator, restricted to `node_names`.

    `remappings` apply to all nodes. The preset is read here, so that an invalid one starts no process, and so that a
    key such as `tracker:` applies in any namespace.
    """
    if unknown_names := set(node_names) - {*NODE_NAMES, "none"}:
        raise InputError(f"there is no node {min(unknown_names)!r}; the nodes are {', '.join(NODE_NAMES)}")
    overrides = [*overrides, f"cameras={','.join(camera.name for camera in cameras)}"]

    def plan_node(node_name: str, node_namespace: str, node_remappings: Mapping[str, str]) -> ProcessSpec:
        section = getattr(load_parameters(preset, overrides, node_namespace), node_name)
        defaults = getattr(Parameters(), node_name)
        values = {name: value for name, value in vars(section).items() if value != getattr(defaults, name)}
        values["use_sim_time"] = use_sim_time
        ros_arguments = _to_parameter_arguments(values) + _to_remapping_arguments(node_remappings)
        return ProcessSpec(node_name, node_namespace, ros_arguments)

    processes = []
    consolidator_remappings = dict(remappings)
    for camera in cameras:
        camera_namespace = join_namespace(namespace, camera.name)
        camera_remappings = {"image": camera.image, "camera_info": camera.camera_info, **remappings}
        processes += [plan_node(node_name, camera_namespace, camera_remappings) for node_name in CAMERA_NODE_NAMES]
        consolidator_remappings[join_namespace(camera.name, "camera_info")] = camera.camera_info
        consolidator_remappings[join_namespace(camera.name, "depth")] = camera.depth
    processes.append(plan_node("consolidator", namespace, consolidator_remappings))
    return [process for process in processes if process.executable in node_names]


def plan_camera_launch(arguments: LaunchArguments) -> list[ProcessSpec]:
    """Plan the processes of camera.launch.py."""
    cameras = _parse_cameras(arguments)
    use_sim_time = _parse_boolean(arguments, "use_sim_time")
    namespace = arguments["namespace"] or "/"
    processes = plan_pipeline_nodes(
        cameras,
        namespace,
        arguments["preset"],
        overrides=[f"{name}={arguments[name]}" for name in ("store", "export_folder") if arguments[name]],
        node_names=split_comma_list(arguments["nodes"]),
        remappings={"pose": arguments["pose"]},
        use_sim_time=use_sim_time,
    )
    rviz_remappings = {}
    if cameras[0].name:  # RViz displays the first camera.
        rviz_remappings = {topic: join_namespace(cameras[0].name, topic) for topic in ("overlay", "saliency")}
    return processes + _plan_recogniser(arguments, namespace) + _plan_rviz(arguments, rviz_remappings, use_sim_time)


def plan_replay_launch(arguments: LaunchArguments) -> list[ProcessSpec]:
    """Plan the processes of replay.launch.py. `replay` starts the nodes itself, once it has read the bag's cameras."""
    replay_arguments = [arguments["bag"], f"--output={arguments['out']}", "--clock"]
    replay_arguments += [f"--{name}={arguments[name]}" for name in ("preset", "store", "nodes") if arguments[name]]
    replay_arguments += [f"--topic={topic}" for topic in split_comma_list(arguments["topic"]) if topic]
    replay = ProcessSpec("replay", arguments["namespace"], [], replay_arguments)
    return [replay, *_plan_rviz(arguments, PRIVATE_TF_REMAPPINGS, use_sim_time=True)]


def _plan_recogniser(arguments: LaunchArguments, namespace: str) -> list[ProcessSpec]:
    """Return the recogniser's process, or none if the argument `recogniser` is empty."""
    values = {name: value for name in RECOGNISER_PARAMETER_NAMES if (value := arguments[f"recogniser_{name}"])}
    if arguments["recogniser"]:
        ros_arguments = _to_parameter_arguments({"method": arguments["recogniser"]} | values)
        return [ProcessSpec("recogniser", namespace, ros_arguments)]
    if values:
        raise InputError(f"recogniser_{next(iter(values))} requires recogniser:=http, openai or local")
    return []


def _plan_rviz(arguments: LaunchArguments, remappings: Mapping[str, str], use_sim_time: bool) -> list[ProcessSpec]:
    """Return RViz's process, or none if the argument `rviz` is false."""
    if not _parse_boolean(arguments, "rviz"):
        return []
    ros_arguments = _to_parameter_arguments({"use_sim_time": use_sim_time}) + _to_remapping_arguments(remappings)
    rviz_arguments = ["-d", str(PRESETS_DIRECTORY / "kod.rviz"), "-f", arguments["fixed_frame"]]
    return [ProcessSpec("rviz2", arguments["namespace"], ros_arguments, rviz_arguments, package="rviz2")]


def _parse_cameras(arguments: LaunchArguments) -> list[CameraConfig]:
    """Parse the arguments of camera.launch.py that have one comma-separated value per camera."""
    image_topics = split_comma_list(arguments["image"])
    camera_count = len(image_topics)
    are_absolute = all(topic.startswith("/") for topic in image_topics)
    if not all(image_topics) or (camera_count > 1 and not are_absolute):
        raise InputError(f"image must be a topic, or comma-separated absolute topics, not {arguments['image']!r}")
    if arguments["cameras"]:
        names = parse_camera_names(",".join(_split_per_camera(arguments, "cameras", camera_count)))
    else:
        names = derive_camera_names(image_topics)
    info_topics = _split_per_camera(arguments, "camera_info", camera_count)
    depth_topics = _split_per_camera(arguments, "depth", camera_count)

    cameras = []
    for name, image_topic, info_topic, depth_topic in zip(names, image_topics, info_topics, depth_topics, strict=True):
        base_topic = PurePosixPath(image_topic)
        if base_topic.name in IMAGE_TRANSPORTS:
            base_topic = base_topic.parent
        elif arguments["transport"] != "raw":
            image_topic = join_namespace(image_topic, arguments["transport"])
        default_info_topic = str(base_topic.parent / "camera_info")
        cameras.append(CameraConfig(name, image_topic, info_topic or default_info_topic, depth_topic))
    return cameras


def _split_per_camera(arguments: LaunchArguments, name: str, camera_count: int) -> list[str]:
    if not arguments[name]:
        return [""] * camera_count
    values = split_comma_list(arguments[name])
    if len(values) != camera_count:
        raise InputError(f"{name} needs one value for each of the {camera_count} image topics, not {arguments[name]!r}")
    return values


def _parse_boolean(arguments: LaunchArguments, name: str) -> bool:
    value = arguments[name].lower()
    if value not in ("true", "false"):
        raise InputError(f"{name} must be true or false, not {arguments[name]!r}")
    return value == "true"


def _to_parameter_arguments(values: Mapping[str, object]) -> list[str]:
    """Encode the values as JSON, which is a subset of the YAML that ROS parses."""
    ros_arguments = []
    for name, value in values.items():
        ros_arguments += ["-p", f"{name}:={json.dumps(value, ensure_ascii=False)}"]
    return ros_arguments


def _to_remapping_arguments(remappings: Mapping[str, str]) -> list[str]:
    ros_arguments = []
    for name, topic in remappings.items():
        if topic:
            ros_arguments += ["-r", f"{name}:={topic}"]
    return ros_arguments
