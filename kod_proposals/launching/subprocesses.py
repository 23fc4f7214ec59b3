"""Starts the installed nodes as separate processes, without `ros2 launch`."""

import os
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from kod_proposals.launching.names import join_namespace
from kod_proposals.launching.plan import EXIT_WITH_PARENT_PREFIX, ProcessSpec


def find_executable(name: str) -> Path:
    """Return the path of an executable in this package's first installation on AMENT_PREFIX_PATH."""
    prefixes = os.environ["AMENT_PREFIX_PATH"].split(os.pathsep)
    directories = (Path(prefix, "lib/kod_proposals") for prefix in prefixes)
    return next(directory for directory in directories if directory.is_dir()) / name


def _build_command(spec: ProcessSpec) -> list[str]:
    ros_arguments = ["--ros-args", "-r", f"__ns:={spec.namespace}", *spec.ros_arguments]
    return [*EXIT_WITH_PARENT_PREFIX, str(find_executable(spec.executable)), *spec.arguments, *ros_arguments]


@contextmanager
def run_processes(specs: Sequence[ProcessSpec]) -> Iterator[dict[str, subprocess.Popen[bytes]]]:
    """Start the processes and yield them by fully qualified node name. On exit, terminate them and wait for them."""
    with ExitStack() as stack:
        processes = {}
        for spec in specs:
            node_name = join_namespace(spec.namespace, spec.executable)
            processes[node_name] = stack.enter_context(subprocess.Popen(_build_command(spec)))
        for process in processes.values():
            # SIGTERM, because the background jobs of a shell script ignore SIGINT until they install a handler.
            stack.callback(process.terminate)
        yield processes
