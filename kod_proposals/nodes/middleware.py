"""Initialises and shuts down rclpy, with workarounds for two faults of Fast DDS."""

import os
import signal
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import rclpy

from kod_proposals.core.paths import PRESETS_DIRECTORY

PROFILE_VARIABLE = "FASTDDS_DEFAULT_PROFILES_FILE"
LEGACY_PROFILE_VARIABLE = "FASTRTPS_DEFAULT_PROFILES_FILE"
LEGACY_PROFILE_DISTRIBUTIONS = ("humble", "iron", "jazzy")
TRANSPORT_VARIABLES = (PROFILE_VARIABLE, LEGACY_PROFILE_VARIABLE, "FASTDDS_BUILTIN_TRANSPORTS")
PROFILE_FILE_NAMES = ("DEFAULT_FASTDDS_PROFILES.xml", "DEFAULT_FASTRTPS_PROFILES.xml")  # In the working directory.
SHUTDOWN_TIMEOUT_S = 10


def get_transport_profile_environment(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variable that enlarges Fast DDS's shared memory, or none if the user has configured the transports.

    With the default segment size, data that was sent to a killed node permanently blocks the sender's large messages.
    """
    if any(environment.get(name) for name in TRANSPORT_VARIABLES):
        return {}
    if any(Path(name).exists() for name in PROFILE_FILE_NAMES):
        return {}
    is_legacy = environment.get("ROS_DISTRO") in LEGACY_PROFILE_DISTRIBUTIONS
    variable = LEGACY_PROFILE_VARIABLE if is_legacy else PROFILE_VARIABLE
    return {variable: str(PRESETS_DIRECTORY / "fastdds.xml")}


@contextmanager
def open_rclpy_context() -> Iterator[None]:
    """Initialise rclpy without its signal handlers, and shut it down on exit."""
    os.environ.update(get_transport_profile_environment(os.environ))
    rclpy.init(signal_handler_options=rclpy.SignalHandlerOptions.NO)
    try:
        yield
    finally:
        # Fast DDS can loop indefinitely if a peer leaves during shutdown. No Python signal handler runs in that loop,
        # so the default action of SIGALRM ends the process.
        signal.alarm(SHUTDOWN_TIMEOUT_S)
        rclpy.try_shutdown()
