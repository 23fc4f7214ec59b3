"""Keeps the consolidator's embedding model equal to that of its proposers, which may run on other machines."""

import time
from functools import cached_property, partial

from rclpy.node import Node
from std_msgs.msg import Header

import kod_proposals.msg as msg
import kod_proposals.srv as srv
from kod_proposals.consolidator import Consolidator
from kod_proposals.core.array_types import BgrImage, Boxes, Embeddings
from kod_proposals.errors import InputError
from kod_proposals.launching.names import join_namespace
from kod_proposals.networks.model import ModelInfo
from kod_proposals.nodes.conversions import read_array_field, read_model_info, to_image_message
from kod_proposals.nodes.service_client import BlockingServiceClient
from kod_proposals.proposing.proposals import EMBEDDING_DIM

RETRY_INTERVAL_S = 10.0  # After the store has rejected a model.


class ModelSynchroniser:
    """Switches the consolidator to the model that the `Tracks` messages name."""

    def __init__(self, node: Node, consolidator: Consolidator) -> None:
        self._node = node
        self._consolidator = consolidator
        self._active_model = msg.Model()
        self._model_by_camera: dict[str, msg.Model] = {}
        self._error_by_camera: dict[str, str] = {}
        self._next_retry_time_s = 0.0

    def synchronise_model(self, camera: str, model: msg.Model) -> None:
        """Begin a new run once all cameras use a new model. Raise `InputError` if `model` differs from the run's."""
        if not model.name:
            return
        self._model_by_camera[camera] = model
        if model != self._active_model:
            if any(other_model != model for other_model in self._model_by_camera.values()):
                self._error_by_camera[camera] = f"the proposer of camera '{camera}' has another model than the others"
            elif time.monotonic() >= self._next_retry_time_s:
                self._try_activate_model(camera, model)
        if model != self._active_model:
            self._error_by_camera.setdefault(camera, f"the store has rejected the proposer's model {model.name!r}")
            raise InputError(self._error_by_camera[camera])
        self._error_by_camera.pop(camera, None)

    def get_problems(self) -> list[str]:
        """Return the error of each camera whose model is not the active one."""
        return list(self._error_by_camera.values())

    def _try_activate_model(self, camera: str, message: msg.Model) -> None:
        try:
            model = read_model_info(message)
            self._consolidator.set_model(model, partial(self._request_embeddings, camera, model))
            self._active_model = message
        except (InputError, ConnectionError) as error:
            self._error_by_camera[camera] = str(error)
            self._next_retry_time_s = time.monotonic() + RETRY_INTERVAL_S

    @cached_property
    def _service_client(self) -> BlockingServiceClient:
        return BlockingServiceClient(self._node)

    def _request_embeddings(self, camera: str, model: ModelInfo, image: BgrImage, boxes: Boxes) -> Embeddings:
        response = self._service_client.call_service(
            srv.Embed,
            join_namespace(camera, "embed"),
            image=to_image_message(image, Header()),
            boxes=boxes.ravel().tolist(),
        )
        if response.model != model.name:
            raise InputError(
                f"the proposer's model changed from {model.name!r} to {response.model!r} "
                "while the store was being rebuilt"
            )
        return read_array_field(response, "embeddings", len(boxes), EMBEDDING_DIM)
