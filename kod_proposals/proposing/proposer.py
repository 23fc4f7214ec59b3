"""The first stage: an image in, ranked regions out."""

from collections.abc import Callable

from kod_proposals.core.array_types import BgrImage, Boxes, Embeddings, FloatArray
from kod_proposals.core.images import compute_box_scale, resize_to_working_resolution
from kod_proposals.parameters import ProposerParameters
from kod_proposals.proposing.learned.method import LearnedProposalMethod
from kod_proposals.proposing.proposals import ProposalMethod, Proposals
from kod_proposals.proposing.saliency.method import SaliencyProposalMethod
from kod_proposals.proposing.transfer.method import TransferProposalMethod

METHODS: dict[str, Callable[[ProposerParameters], ProposalMethod]] = {
    "learned": LearnedProposalMethod,
    "saliency": SaliencyProposalMethod,
    "transfer": TransferProposalMethod,
}


class Proposer:
    """Proposes regions in (H, W, 3) uint8 BGR images."""

    def __init__(self, parameters: ProposerParameters) -> None:
        self._method = METHODS[parameters.method](parameters)

    def update(self, image: BgrImage) -> Proposals:
        """Return the proposals, best first, with boxes in the pixels of `image`. Threads may call this concurrently."""
        small = resize_to_working_resolution(image)
        proposals = self._method.propose(small)
        proposals.boxes *= compute_box_scale(small, image)
        return proposals

    def propose_in_sequence(self, image: BgrImage, time_s: float, wait: bool = True) -> Proposals:
        """Like `update`, but faster: reuse the features of this camera's earlier key frames.

        Without `wait`, DINOv2 runs in the background, so the result depends on timing.
        """
        small = resize_to_working_resolution(image)
        proposals = self._method.propose_in_sequence(small, time_s, wait)
        proposals.boxes *= compute_box_scale(small, image)
        return proposals

    def reset(self) -> None:
        """Start a new sequence."""
        self._method.reset()

    def embed_boxes(self, image: BgrImage, boxes: Boxes) -> Embeddings:
        """Return the embeddings that proposals with these (N, 4) `boxes` would have."""
        small = resize_to_working_resolution(image)
        return self._method.embed_boxes(small, boxes * compute_box_scale(image, small))

    def compute_saliency(self, image: BgrImage) -> FloatArray:
        """Return a map from 0 to 1, of any size, of where the method expects objects."""
        return self._method.compute_saliency(resize_to_working_resolution(image))
