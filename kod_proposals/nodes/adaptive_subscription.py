"""Subscriptions to external topics, whose message type and QoS are not known in advance."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib import import_module
from typing import Any, NamedTuple

from rclpy.callback_groups import CallbackGroup
from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy
from rclpy.subscription import Subscription
from rclpy.topic_endpoint_info import TopicEndpointInfo

from kod_proposals.nodes.rclpy_adapters import take_message

STALE_TOPIC_TIMEOUT_S = 3.0
DEBUG_IMAGE_TOPIC_SUFFIXES = ("/overlay", "/saliency", "/sheet")  # This package's outputs; never suggested as inputs.


class PolledCallbackGroup(CallbackGroup):
    """A group whose subscriptions never wake the executor. Read their messages with `take_queued_messages`."""

    def can_execute(self, _entity: object) -> bool:
        """Return False for every entity."""
        return False


def take_queued_messages(subscription: Subscription) -> Iterator[Any]:
    """Yield the queued messages, oldest first. The executor takes only one per cycle, however long the cycle is."""
    for _ in range(subscription.qos_profile.depth):
        message = take_message(subscription)
        if message is None:
            return
        yield message


class _TopicProfile(NamedTuple):
    """A message type, and the strictest QoS that all publishers of a topic offer."""

    type_name: str
    reliability: ReliabilityPolicy
    durability: DurabilityPolicy


def _find_common_profile(publishers: Sequence[TopicEndpointInfo]) -> _TopicProfile | None:
    if not publishers:
        return None
    offered_qos = [publisher.qos_profile for publisher in publishers]
    # Prefer reliable delivery: with the default configuration, best effort loses most large frames.
    is_reliable = all(qos.reliability == ReliabilityPolicy.RELIABLE for qos in offered_qos)
    is_latched = all(qos.durability == DurabilityPolicy.TRANSIENT_LOCAL for qos in offered_qos)
    return _TopicProfile(
        publishers[0].topic_type,
        ReliabilityPolicy.RELIABLE if is_reliable else ReliabilityPolicy.BEST_EFFORT,
        DurabilityPolicy.TRANSIENT_LOCAL if is_latched else DurabilityPolicy.VOLATILE,
    )


class AdaptiveSubscription:
    """A subscription that adopts the message type and QoS of the topic's publishers, in any start order.

    `queue_depths` maps the name of each accepted message type to its queue depth. Without a `callback`, poll the
    subscription with `take_messages`.
    """

    def __init__(
        self, node: Node, topic: str, queue_depths: Mapping[str, int], callback: Callable[[Any], None] | None = None
    ) -> None:
        self.topic = node.resolve_topic_name(topic)
        self.is_remapped = self.topic != node.resolve_topic_name(topic, only_expand=True)
        self._node = node
        self._unresolved_topic = topic
        self._queue_depths = queue_depths
        self._callback = callback
        self._callback_group = None if callback else PolledCallbackGroup()
        self._subscription: Subscription | None = None
        self._profile: _TopicProfile | None = None
        self._published_types: set[str] = set()
        self._last_activity_time_s = 0.0

    @property
    def is_connected(self) -> bool:
        """Whether the topic has a publisher of an accepted type, and is subscribed to."""
        return self._subscription is not None

    def take_messages(self) -> list[Any]:
        """Return the queued messages, oldest first."""
        if self._subscription is None:
            return []
        messages = list(take_queued_messages(self._subscription))
        if messages:
            self._last_activity_time_s = time.monotonic()
        return messages

    def match_publishers(self) -> None:
        """Recreate the subscription if the publishers' type or QoS has changed. Call this periodically."""
        publishers = self._node.get_publishers_info_by_topic(self.topic)
        self._published_types = {publisher.topic_type for publisher in publishers}
        accepted_publishers = [publisher for publisher in publishers if publisher.topic_type in self._queue_depths]
        profile = _find_common_profile(accepted_publishers)
        if profile == self._profile:
            return
        if self._subscription:
            self._node.destroy_subscription(self._subscription)
        self._profile = profile
        self._last_activity_time_s = time.monotonic()
        self._subscription = self._create_subscription(profile) if profile else None

    def get_problems(self) -> list[str]:
        """Return the reason why no messages arrive, or an empty list if they do."""
        if self._subscription:
            is_stale = time.monotonic() - self._last_activity_time_s > STALE_TOPIC_TIMEOUT_S
            return [f"{self.topic} has a publisher, but nothing arrives"] if is_stale else []
        if self._profile:
            return [f"{self.topic} carries {self._profile.type_name}, whose package is not installed here"]
        if self._published_types:
            published_types = ", ".join(sorted(self._published_types))
            return [f"{self.topic} carries {published_types}, not {' or '.join(self._queue_depths)}"]
        alternatives = ", ".join(self._find_alternative_topics()) or "none"
        return [f"no publisher on {self.topic} (topics of that type: {alternatives})"]

    def _find_alternative_topics(self) -> list[str]:
        return [
            topic
            for topic, type_names in self._node.get_topic_names_and_types()
            if self._queue_depths.keys() & type_names and not topic.endswith(DEBUG_IMAGE_TOPIC_SUFFIXES)
        ]

    def _create_subscription(self, profile: _TopicProfile) -> Subscription | None:
        """Return None if the package of the message type is not installed."""
        package, _, class_name = profile.type_name.split("/")
        try:
            message_type = getattr(import_module(f"{package}.msg"), class_name)
        except ImportError:
            return None
        qos = QoSProfile(
            depth=self._queue_depths[profile.type_name], reliability=profile.reliability, durability=profile.durability
        )
        return self._node.create_subscription(
            message_type, self._unresolved_topic, self._on_message, qos, callback_group=self._callback_group
        )

    def _on_message(self, message: Any) -> None:
        self._last_activity_time_s = time.monotonic()
        if self._callback:
            self._callback(message)
