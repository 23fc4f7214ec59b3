"""Writes a `FusionNetwork` as 8-bit ONNX of format 2, or of format 1 if it has no head."""

import copy
from collections.abc import Sequence

import numpy as np
import onnx
import torch
from torch import Tensor, nn
from torch.nn import functional

from kod_proposals.core.array_types import Array, BgrImage
from kod_proposals.networks.runtime import BASE_NETWORK_FORMAT, FORMAT_KEY, FUSION_NETWORK_FORMAT
from kod_proposals.parameters import ProposerParameters
from kod_proposals.proposing.learned.dino_features import DinoFeatures, compute_tokens
from kod_proposals.proposing.learned.method import make_network_input
from kod_proposals.training.proposer.architecture import WEIGHT_LEVEL_COUNT
from kod_proposals.training.proposer.fusion_network import FusionNetwork
from kod_proposals.training.proposer.onnx_export import (
    PROPOSER_OUTPUTS,
    InputEncoding,
    add_alpha_channel,
    quantise_module,
)

PATCH_SAMPLES_PER_ROW = 24


class _ChannelsLastNetwork(nn.Module):
    def __init__(self, network: FusionNetwork) -> None:
        super().__init__()
        self.network = network

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        outputs = self.network(*(values.permute(0, 3, 1, 2) for values in inputs))
        return [output.permute(0, 2, 3, 1) for output in outputs]


@torch.no_grad()
def export_fusion_network(network: FusionNetwork, calibration_images: Sequence[BgrImage]) -> onnx.ModelProto:
    """Return the model. The `calibration_images` guide the rounding, and set the ranges of the activations."""
    network = copy.deepcopy(network).cpu()
    feeds = []
    for pixels in map(make_network_input, calibration_images):
        feed: dict[str, Array] = {"image": pixels[None].astype(np.float32)}
        if network.top is not None:
            feed |= DinoFeatures(compute_tokens(pixels, ProposerParameters.token_side)).to_network_inputs(pixels)
        feeds.append(feed)
    images = [torch.from_numpy(feed["image"][..., :3]).permute(0, 3, 1, 2) for feed in feeds]
    # The first layers detect faint edges in bright pixels, and plain rounding would cost them most of that.
    for index, convolution in enumerate(network.front):
        moments = [_compute_patch_moments(convolution, network.front[:index](image)) for image in images]
        _round_with_compensation(convolution, torch.stack(moments).mean(0))
    network.front[0] = nn.Sequential(add_alpha_channel(network.front[0]), nn.ReLU())
    model = quantise_module(_ChannelsLastNetwork(network), feeds, PROPOSER_OUTPUTS, InputEncoding(1.0, 0))
    network_format = BASE_NETWORK_FORMAT if network.top is None else FUSION_NETWORK_FORMAT
    onnx.helper.set_model_props(model, {FORMAT_KEY: network_format, "embeddings": network.embedding_name})
    return model


def _compute_patch_moments(convolution: nn.Module, features: Tensor) -> Tensor:
    """Return the second moments of the patches that the layer reads, with a final 1 for its bias."""
    kernel_size = convolution.get_parameter("weight").shape[-1]
    stride = features.shape[-1] // PATCH_SAMPLES_PER_ROW | 1
    patches = functional.unfold(features, kernel_size, padding=kernel_size // 2, stride=stride).mT.flatten(0, 1)
    patches = functional.pad(patches, (0, 1), value=1.0).double()
    return patches.T @ patches / len(patches)


def _round_with_compensation(convolution: nn.Module, moments: Tensor) -> None:
    """Round the weights column by column, and correct the remaining ones by least squares (GPTQ, Frantar et al.).

    Each filter's largest weight is kept, because it sets the quantiser's step.
    """
    weight = convolution.get_parameter("weight")
    bias = convolution.get_parameter("bias")
    original = weight.flatten(1).double()
    columns = torch.column_stack([original, bias])
    inverse = torch.linalg.inv(moments + 1e-5 * torch.diag(moments.diag() + 1e-3))
    max_magnitudes, max_indices = original.abs().max(1)
    steps = max_magnitudes.clamp(min=1e-12) / WEIGHT_LEVEL_COUNT
    for index in range(original.shape[1]):
        nearest = (columns[:, index] / steps).round().clamp(-WEIGHT_LEVEL_COUNT, WEIGHT_LEVEL_COUNT) * steps
        rounded = torch.where(max_indices == index, original[:, index], nearest)
        compensation = inverse[index] / inverse[index, index]
        columns -= torch.outer(columns[:, index] - rounded, compensation)
        inverse = inverse - torch.outer(inverse[:, index], compensation)
    weight.copy_(columns[:, :-1].reshape(weight.shape))
    bias.copy_(columns[:, -1])
