"""The only uses of rclpy's private API. Check these functions first after an upgrade of ROS."""

from typing import Any

from rclpy.node import Node
from rclpy.subscription import Subscription


def get_parameter_overrides(node: Node) -> dict[str, Any]:
    """Return the parameter values from the command line and from parameter files, including undeclared ones."""
    return {name: parameter.value for name, parameter in node._parameter_overrides.items()}


def take_message(subscription: Subscription) -> Any | None:
    """Take the oldest queued message without an executor. Return None if the queue is empty."""
    with subscription.handle:
        message_and_info = subscription.handle.take_message(subscription.msg_type, False)
    return None if message_and_info is None else message_and_info[0]
