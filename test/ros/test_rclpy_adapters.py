"""The private parts of rclpy that the nodes use still behave as the adapters assume."""

from rclpy.node import Node
from std_msgs.msg import UInt32

from kod_proposals.nodes.adaptive_subscription import PolledCallbackGroup
from kod_proposals.nodes.rclpy_adapters import get_parameter_overrides, take_message


def test_parameter_overrides_include_undeclared_parameters(harness):
    node = Node("overridden", namespace=harness.get_namespace(), cli_args=["--ros-args", "-p", "undeclared:=3"])
    overrides = get_parameter_overrides(node)
    node.destroy_node()
    assert overrides == {"undeclared": 3}


def test_take_message_returns_a_queued_message_once(harness):
    subscription = harness.create_subscription(UInt32, "count", lambda _: None, 1, callback_group=PolledCallbackGroup())
    publisher = harness.get_publisher(UInt32, "count")
    harness.wait_until(publisher.get_subscription_count)
    publisher.publish(UInt32(data=7))
    assert harness.wait_until(lambda: take_message(subscription)).data == 7
    assert take_message(subscription) is None
