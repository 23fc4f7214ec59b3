"""The Fast DDS profile enlarges the shared memory, and enables no transport that the user has disabled."""

import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from kod_proposals.core.paths import PRESETS_DIRECTORY

LOOPBACK_ONLY_PROFILE = """<profiles xmlns="http://www.eprosima.com/XMLSchemas/fastRTPS_Profiles">
<transport_descriptors><transport_descriptor><transport_id>lo</transport_id><type>UDPv4</type>
<interfaceWhiteList><address>127.0.0.1</address></interfaceWhiteList></transport_descriptor></transport_descriptors>
<participant profile_name="mine" is_default_profile="true"><rtps><useBuiltinTransports>false</useBuiltinTransports>
<userTransports><transport_id>lo</transport_id></userTransports></rtps></participant></profiles>"""
LIST_NODES_SCRIPT = """
import sys, time, rclpy
rclpy.init()
node = rclpy.create_node("outsider")
deadline_s = time.monotonic() + 60
while "open" not in node.get_node_names() and time.monotonic() < deadline_s:
    time.sleep(0.1)
time.sleep(2)  # Allow for the discovery of any node that is wrongly reachable.
print(*node.get_node_names())
"""


def test_profile_leaves_the_network_transports_to_ros():
    """Humble confines a node by adding a transport, so an unrestricted transport in the profile would defeat that."""
    profile = ElementTree.parse(PRESETS_DIRECTORY / "fastdds.xml")
    assert [element.text for element in profile.findall(".//{*}type")] == ["SHM"]
    assert profile.find(".//{*}useBuiltinTransports") is None


@pytest.mark.parametrize(
    ("user_environment", "expect_large"), [({}, True), ({"FASTDDS_BUILTIN_TRANSPORTS": "DEFAULT"}, False)]
)
def test_node_uses_a_large_shared_memory_segment_by_default(harness, user_environment, expect_large):
    harness.start_nodes("scorer", env=os.environ | user_environment)
    harness.wait_until(lambda: harness.has_status_text("scorer", "waiting"))
    open_paths = [link.resolve() for link in Path(f"/proc/{harness.processes['scorer'].pid}/fd").iterdir()]
    segments = [Path(str(lock).removesuffix("_el")) for lock in open_paths if lock.match("/dev/shm/fast*_el")]
    max_segment_bytes = max(segment.stat().st_size for segment in segments)
    assert (max_segment_bytes > 2**25) == expect_large


def test_second_host_discovers_only_the_unconfined_node(second_host_prefix, harness, tmp_path):
    for name in ("DEFAULT_FASTDDS_PROFILES.xml", "DEFAULT_FASTRTPS_PROFILES.xml"):
        (tmp_path / name).write_text(LOOPBACK_ONLY_PROFILE)
    subnet_environment = os.environ | {"ROS_AUTOMATIC_DISCOVERY_RANGE": "SUBNET"}
    confined_options = {"by_range": {"env": os.environ}, "by_profile": {"env": subnet_environment, "cwd": tmp_path}}
    if os.environ["ROS_DISTRO"] == "jazzy":  # Kilted no longer reads this variable.
        confined_options["by_localhost_only"] = {"env": subnet_environment | {"ROS_LOCALHOST_ONLY": "1"}}
    for name, popen_options in (confined_options | {"open": {"env": subnet_environment}}).items():
        harness.start_nodes(
            "scorer", alias=name, options=["-r", f"__node:={name}"], stderr=subprocess.PIPE, **popen_options
        )
    for process in harness.processes.values():
        assert any(b"waiting for" in line for line in process.stderr)
    command = [*second_host_prefix, sys.executable, "-c", LIST_NODES_SCRIPT]
    node_names = subprocess.check_output(command, env=subnet_environment, text=True).split()
    assert set(node_names) == {"outsider", "open"}
