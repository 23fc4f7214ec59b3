"""Fixtures that start the installed nodes."""

import os
import subprocess
import time

import pytest
import rclpy
from harness import NodeTestHarness

LINK_TIMEOUT_S = 10


@pytest.fixture(scope="session", autouse=True)
def rclpy_context():
    rclpy.init()
    yield
    rclpy.shutdown()


@pytest.fixture
def harness():
    """A harness that has started no node."""
    with NodeTestHarness() as new_harness:
        yield new_harness


@pytest.fixture(scope="module")
def node_options(tmp_path_factory):
    """The ROS arguments of the nodes of `module_pipeline`. A module may override this fixture."""
    return ["-p", f"export_folder:={tmp_path_factory.getbasetemp()}"]


@pytest.fixture(scope="module")
def module_pipeline(node_options):
    """A harness with all four nodes connected. A module's tests share it, because the nodes are slow to start."""
    with NodeTestHarness() as new_harness:
        new_harness.start_nodes(options=node_options)
        new_harness.wait_until_connected()
        yield new_harness


@pytest.fixture
def pipeline(module_pipeline):
    """`module_pipeline` for one test. Its recordings end with the test, so that they do not slow down later tests."""
    with module_pipeline.limit_recordings():
        yield module_pipeline


def wait_until_link_is_up(command_prefix, link_name):
    """Linux can take a second to report a new link as up, and a node that starts before then never uses it."""
    deadline_s = time.monotonic() + LINK_TIMEOUT_S
    while b"state UP" not in subprocess.check_output([*command_prefix, "ip", "link", "show", link_name]):
        assert time.monotonic() < deadline_s
        time.sleep(0.05)


def configure_link(command_prefix, link_name, address):
    subprocess.run([*command_prefix, "ip", "address", "add", address, "dev", link_name], check=True)
    subprocess.run([*command_prefix, "ip", "link", "set", link_name, "up"], check=True)


@pytest.fixture
def second_host_prefix():
    """A command prefix that enters a second network namespace with its own /dev/shm, connected by a veth pair."""
    if not os.environ.get("KOD_OWN_NETWORK"):
        pytest.skip("needs root, for network namespaces")
    script = "ip link set lo up && mount -t tmpfs tmpfs /dev/shm && echo ready && exec sleep infinity"
    with subprocess.Popen(["unshare", "--net", "--mount", "bash", "-c", script], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            command_prefix = ["nsenter", "--net", "--mount", "--target", str(process.pid)]
            subprocess.run(f"ip link add near type veth peer name far netns {process.pid}".split(), check=True)
            configure_link([], "near", "10.99.0.1/24")
            configure_link(command_prefix, "far", "10.99.0.2/24")
            wait_until_link_is_up([], "near")
            wait_until_link_is_up(command_prefix, "far")
            yield command_prefix
        finally:
            subprocess.run(["ip", "link", "delete", "near"], check=False)
            process.kill()
