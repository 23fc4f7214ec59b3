"""The proposer node."""

from sensor_msgs.msg import Image
from std_msgs.msg import Header

import kod_proposals.msg as msg
import kod_proposals.srv as srv
from kod_proposals.codecs.ros_image import decode_image_message
from kod_proposals.codecs.ros_messages import get_stamp_ns
from kod_proposals.core.array_types import BgrImage
from kod_proposals.core.images import resize_to_working_resolution
from kod_proposals.networks.model import load_model_info
from kod_proposals.nodes.base_node import BaseNode, run_node
from kod_proposals.nodes.camera_subscriber import CameraSubscriber, ReceivedImage
from kod_proposals.nodes.conversions import (
    get_key_frame_image,
    read_boxes,
    to_image_message,
    to_model_message,
    write_array_field,
    write_array_fields,
)
from kod_proposals.nodes.parameters import declare_parameter_section
from kod_proposals.nodes.warm_up import WARM_UP_IMAGE
from kod_proposals.parameters import ProposerParameters
from kod_proposals.proposing.proposals import Proposals
from kod_proposals.proposing.proposer import Proposer
from kod_proposals.visualisation.overlay import draw_heat_map


class ProposerNode(BaseNode):
    """Publishes proposals for the tracker's newest key frame or, with the parameter `alone`, for camera images."""

    def __init__(self) -> None:
        super().__init__("proposer")
        parameters = declare_parameter_section(self, ProposerParameters, self._apply_parameters)
        self._apply_parameters(parameters)
        self._epoch = 0
        self._saliency_publisher = self.create_publisher(Image, "saliency", 1)
        if parameters.alone:
            self._proposals_publisher = self.create_publisher(msg.Proposals, "proposals", 2)
            CameraSubscriber(self, self._on_image)
        else:
            self._proposals_publisher = self.create_required_publisher(msg.Proposals, "proposals", "tracker", 2)
            self.create_required_subscription(msg.KeyFrame, "key_frames", self._on_key_frame, "tracker", 1)
        self.create_guarded_service(srv.Embed, "embed", self._handle_embed)

    def _apply_parameters(self, parameters: ProposerParameters) -> None:
        # Load both before assigning either, so that an error in loading leaves the node unchanged.
        proposer = Proposer(parameters)
        model_message = to_model_message(load_model_info(parameters))
        self._proposer = proposer
        self._model_message = model_message
        self._proposer.update(WARM_UP_IMAGE)

    def _handle_embed(self, request: srv.Embed.Request, response: srv.Embed.Response) -> None:
        boxes = read_boxes(request, len(request.boxes) // 4)
        response.model = self._model_message.name
        write_array_field(response.embeddings, self._proposer.embed_boxes(decode_image_message(request.image), boxes))

    def _on_key_frame(self, key_frame: msg.KeyFrame) -> None:
        image = get_key_frame_image(key_frame)
        pixels = decode_image_message(image)
        if key_frame.frame.epoch != self._epoch:  # A restarted tracker's time begins at zero again.
            self._proposer.reset()
            self._epoch = key_frame.frame.epoch
        proposals = self._proposer.propose_in_sequence(pixels, key_frame.frame.time, wait=False)
        self._publish_proposals(proposals, image.header, pixels, key_frame.frame)

    def _on_image(self, image: ReceivedImage) -> None:
        dropped_count = self.statistics.estimate_dropped_by_stamp(get_stamp_ns(image))
        proposals = self._proposer.update(image.pixels)
        self._publish_proposals(proposals, image.header, image.pixels, msg.FrameInfo(), dropped_count)

    def _publish_proposals(
        self, proposals: Proposals, header: Header, pixels: BgrImage, frame_info: msg.FrameInfo, dropped_count: int = 0
    ) -> None:
        height, width = pixels.shape[:2]
        message = msg.Proposals(header=header, frame=frame_info, width=width, height=height, model=self._model_message)
        write_array_fields(message, proposals)
        self._proposals_publisher.publish(message)
        self.record_frame(message, dropped_count)
        if self._saliency_publisher.get_subscription_count():
            heat_map = draw_heat_map(resize_to_working_resolution(pixels), self._proposer.compute_saliency(pixels))
            self._saliency_publisher.publish(to_image_message(heat_map, header))


def main() -> None:
    """Run the proposer node."""
    run_node(ProposerNode)
