"""Blocking calls to this package's services, from a callback or from another thread."""

import time
from collections.abc import Callable
from typing import Any

from rclpy.client import Client
from rclpy.executors import SingleThreadedExecutor
from rclpy.node import Node
from rclpy.task import Future

from kod_proposals.errors import InputError

SERVICE_TIMEOUT_S = 10.0
POLL_INTERVAL_S = 0.5


class BlockingServiceClient:
    """Calls services through a hidden node, because `owner`'s executor cannot take a response during a callback.

    A wait ends early once `is_stopped` returns True.
    """

    def __init__(self, owner: Node, is_stopped: Callable[[], bool] = lambda: False) -> None:
        self._owner = owner
        self._is_stopped = is_stopped
        self._node = Node(
            f"_{owner.get_name()}_calls",
            namespace=owner.get_namespace(),
            use_global_arguments=False,
            enable_rosout=False,
            start_parameter_services=False,
        )
        self._executor = SingleThreadedExecutor()
        self._executor.add_node(self._node)
        self._clients: dict[str, Client] = {}

    def call_service(self, service_type: Any, name: str, /, **request_fields: object) -> Any:
        """Return the response. Raise `ConnectionError` on a timeout, and `InputError` if `success` is false."""
        if name not in self._clients:
            self._clients[name] = self._node.create_client(service_type, self._owner.resolve_service_name(name))
        client = self._clients[name]
        if not self._poll_until(lambda: client.wait_for_service(POLL_INTERVAL_S)):
            raise ConnectionError(f"no node offers the service {client.srv_name}")
        future = client.call_async(service_type.Request(**request_fields))
        if not self._poll_until(lambda: self._poll_future(future)):
            client.remove_pending_request(future)
            raise ConnectionError(f"the service {client.srv_name} did not answer")
        response = future.result()
        if not response.success:
            raise InputError(response.message)
        return response

    def _poll_future(self, future: Future) -> bool:
        self._executor.spin_until_future_complete(future, POLL_INTERVAL_S)
        return future.done()

    def _poll_until(self, poll: Callable[[], bool]) -> bool:
        """Repeat the blocking call `poll` until it returns True. Return False on a timeout or a stop request."""
        deadline_s = time.monotonic() + SERVICE_TIMEOUT_S
        while not poll():
            if time.monotonic() >= deadline_s or self._is_stopped():
                return False
        return True
