"""The launch actions that both launch files use: common arguments, and the start and exit of their processes."""

from collections.abc import Callable
from typing import Any

from launch.actions import DeclareLaunchArgument, OpaqueFunction, Shutdown
from launch.events.process import ProcessExited
from launch.launch_context import LaunchContext
from launch_ros.actions import Node
from launch_ros.substitutions import ExecutableInPackage

from kod_proposals.errors import InputError
from kod_proposals.launching.plan import (
    EXIT_CODE_START_FAILED,
    EXIT_WITH_PARENT_PREFIX,
    NODE_NAMES,
    LaunchArguments,
    ProcessSpec,
)

RESPAWN_DELAY_S = 1.0


def declare_argument(name: str, default: str | None, description: str, **options: Any) -> DeclareLaunchArgument:
    """Declare a launch argument. It is required if `default` is None."""
    return DeclareLaunchArgument(name, default_value=default, description=description, **options)


def declare_common_arguments() -> list[DeclareLaunchArgument]:
    """Declare the arguments that both launch files accept."""
    return [
        declare_argument("namespace", "kod", "The namespace of the nodes and their topics."),
        declare_argument("preset", "default", "A shipped preset's name, or a parameter file."),
        declare_argument("store", "", "A file that keeps the objects from run to run."),
        declare_argument("nodes", ",".join(NODE_NAMES), "The nodes to start on this machine, or none."),
        declare_argument("rviz", "false", "Whether to start RViz."),
        declare_argument("fixed_frame", "camera", "RViz's fixed frame: the camera's frame, or map."),
    ]


def make_start_action(plan_processes: Callable[[LaunchArguments], list[ProcessSpec]]) -> OpaqueFunction:
    """Return an action that starts the planned processes, or fails before starting any if one is not installed."""

    def make_node_actions(context: LaunchContext) -> list[Node]:
        processes = plan_processes(context.launch_configurations)
        for process in processes:
            ExecutableInPackage(process.executable, process.package).perform(context)  # Raises if it is missing.
        user_prefix = context.launch_configurations.get("launch-prefix", "")
        prefix = " ".join([*EXIT_WITH_PARENT_PREFIX, user_prefix])
        return [_make_node_action(process, prefix) for process in processes]

    return OpaqueFunction(function=make_node_actions)


def _make_node_action(process: ProcessSpec, prefix: str) -> Node:
    executable = process.executable

    def on_exit(event: ProcessExited, context: LaunchContext) -> Shutdown | None:
        if context.is_shutdown or executable == "rviz2":
            return None
        if event.returncode == EXIT_CODE_START_FAILED or (executable == "replay" and event.returncode):
            # Only an exception makes `ros2 launch` exit with a non-zero code.
            raise InputError(f"the {executable} failed; its message is above")
        return Shutdown() if executable == "replay" else None

    return Node(
        package=process.package,
        executable=executable,
        exec_name=executable,
        namespace=process.namespace,
        arguments=list(process.arguments),
        ros_arguments=process.ros_arguments,
        prefix=prefix,
        output="screen",
        respawn=executable not in ("replay", "rviz2"),
        respawn_delay=RESPAWN_DELAY_S,
        on_exit=on_exit,
    )
