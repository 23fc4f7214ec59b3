"""The recogniser node. It accesses the inventory only through services, so it can run on any machine."""

import logging
import threading
import traceback
from contextlib import suppress
from typing import NamedTuple, cast

import numpy as np
from std_msgs.msg import UInt32

import kod_proposals.srv as srv
from kod_proposals.codecs.image import decode_image
from kod_proposals.core.array_types import BgrImage
from kod_proposals.errors import InputError, to_printable_line
from kod_proposals.inventory.records import Answer, Query
from kod_proposals.nodes.base_node import LATCHED_QOS, BaseNode, run_node
from kod_proposals.nodes.parameters import declare_parameter_section
from kod_proposals.nodes.service_client import BlockingServiceClient
from kod_proposals.observation.views import View
from kod_proposals.parameters import RecogniserParameters
from kod_proposals.recognition.factory import open_recogniser
from kod_proposals.recognition.worker import RecognitionWorker

logger = logging.getLogger(__name__)


class _RemoteView(NamedTuple):
    """The members of `View` that a recogniser reads."""

    key: int
    crop_box: list[int]
    jpeg: bytes

    def decode_pixels(self) -> BgrImage:
        return decode_image(np.frombuffer(self.jpeg, np.uint8), f"the crop of view {self.key}")


class RemoteQueryQueue:
    """The query methods of `Inventory`, over services. Tolerates a consolidator that starts late or restarts."""

    def __init__(self, node: BaseNode, stop_event: threading.Event) -> None:
        self._service_client = BlockingServiceClient(node, stop_event.is_set)
        self._stop_event = stop_event
        self._open_query_count = 0
        self._may_have_queries = threading.Event()
        node.create_required_subscription(UInt32, "open_queries", self._on_open_queries, "consolidator", LATCHED_QOS)

    def open_queries(self) -> int:
        """Return the number of open queries that the consolidator last published."""
        return self._open_query_count

    def take_query(self, lease_s: float, twins: bool, /) -> Query | None:
        """Lease the best open query for `lease_s` seconds. Return None if there is none, or if the call fails."""
        if not self._may_have_queries.is_set():
            return None
        self._may_have_queries.clear()
        try:
            response = self._service_client.call_service(srv.TakeQuery, "take_query", lease=lease_s, twins=twins)
        except (ConnectionError, InputError) as error:
            logger.warning("no query was taken: %s", error)
            return None
        if not response.found:
            return None
        self._may_have_queries.set()
        crop = response.crop
        view = _RemoteView(crop.view, crop.crop_box.tolist(), bytes(crop.image.data))
        return Query(crop.id, response.score, cast(View, view))

    def put_off(self, candidate_id: int, delay_s: float, /) -> None:
        """Release the query of `candidate_id`, to be offered again after `delay_s`."""
        with suppress(ConnectionError):  # The lease expires instead.
            self._service_client.call_service(srv.PutOff, "put_off", id=candidate_id, seconds=float(delay_s))

    def answer(self, candidate_id: int, answer: Answer | None, view_key: int | None, /) -> int:
        """Store `answer` and return the canonical id. Retry until the consolidator responds or the node stops."""
        name, confidence = answer or ("", 0.0)
        while True:
            try:
                response = self._service_client.call_service(
                    srv.SetName, "set_name", id=candidate_id, name=name, confidence=confidence, view=view_key or 0
                )
                return response.id
            except ConnectionError as error:
                if self._stop_event.is_set():
                    raise InputError(str(error)) from error

    def _on_open_queries(self, message: UInt32) -> None:
        self._open_query_count = message.data
        if message.data:
            self._may_have_queries.set()


class RecogniserNode(BaseNode):
    """Answers the consolidator's queries in a worker thread."""

    def __init__(self) -> None:
        super().__init__("recogniser")
        parameters = declare_parameter_section(self, RecogniserParameters, self._reject_parameter_change)
        self._stop_event = threading.Event()
        self._fatal_error = ""
        query_queue = RemoteQueryQueue(self, self._stop_event)
        self._worker = RecognitionWorker(query_queue, open_recogniser(parameters), parameters, self._stop_event.is_set)
        self.statistics.counts = {"asked": 0, "named": 0, "skipped": 0}
        self._worker_thread = threading.Thread(target=self._run_worker, daemon=True)
        self._worker_thread.start()

    def get_problems(self) -> list[str]:
        """Return the error that stopped the worker, or else its latest error, if any."""
        problem = self._fatal_error or self._worker.last_error
        return [problem] if problem else []

    def close(self) -> None:
        """Stop the worker, and wait for its thread."""
        self._stop_event.set()
        self._worker_thread.join()

    def _reject_parameter_change(self, _parameters: RecogniserParameters) -> None:
        """Reject every change: anyone on the network could otherwise redirect the crops and the API key."""
        raise InputError("the recogniser's parameters are fixed while it runs")

    def _run_worker(self) -> None:
        """If the worker fails, keep the node running to report the error, so that the rest of the launch continues."""
        try:
            for candidate_id, answer in self._worker.run(follow=True):
                self.statistics.counts["asked"] += 1
                if answer is not None:
                    self.statistics.counts["named"] += 1
                description = f"{answer.name} ({answer.confidence:.2f})" if answer else "no name"
                self.get_logger().info(to_printable_line(f"object {candidate_id}: {description}"))
        except Exception as error:
            if not isinstance(error, InputError):
                traceback.print_exc()
            self._fatal_error = f"stopped asking: {error}"


def main() -> None:
    """Run the recogniser node."""
    run_node(RecogniserNode)
