"""Writes a trained network as ONNX with 8-bit weights and activations."""

import logging
import re
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import onnx
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parametrize

from kod_proposals.core.array_types import Array, BgrImage
from kod_proposals.networks.runtime import BASE_NETWORK_FORMAT, FORMAT_KEY, import_onnx_runtime
from kod_proposals.proposing.learned.method import make_network_input
from kod_proposals.training.proposer.architecture import ProposerNetwork
from kod_proposals.training.proposer.vision_transformer import INPUT_MEAN, INPUT_SCALE

OPSET_VERSION = 17
PROPOSER_OUTPUTS = ("cells", "appearance", "backbone")
STATIC_OPERATORS = ["Conv", "Relu", "Add", "Transpose", "Gather", "Concat"]
# These nodes get no fixed activation range: their channels differ too much in range to share one.
UNCALIBRATED_NODE_PATTERN = r"^/transformer/|/(decoder/output|people/people\.2|head)/Conv$"


class InputEncoding(NamedTuple):
    """A network's input is `scale * (pixel - zero_point)`."""

    scale: float
    zero_point: int


class _ChannelsLastNetwork(nn.Module):
    """Takes a normalised (1, H, W, 4) BGRA image, and returns the named outputs as (1, rows, columns, channels)."""

    def __init__(self, network: ProposerNetwork, output_names: Sequence[str]) -> None:
        super().__init__()
        self._output_names = output_names
        self.network = ProposerNetwork(network.variant_name)
        self.network.load_state_dict(network.state_dict())
        for module in list(self.network.modules()):
            if parametrize.is_parametrized(module):
                parametrize.remove_parametrizations(module, "weight")
        self.network.stem[0] = add_alpha_channel(self.network.stem[0])

    def forward(self, image: Tensor) -> list[Tensor]:
        output = self.network.forward_normalised(image.permute(0, 3, 1, 2))
        return [getattr(output, name).permute(0, 2, 3, 1) for name in self._output_names]


def export_network(
    network: ProposerNetwork, calibration_images: Sequence[BgrImage], output_names: Sequence[str] = PROPOSER_OUTPUTS
) -> onnx.ModelProto:
    """Return a model of format 1 with only the layers that `output_names` need."""
    all_pixels = map(make_network_input, calibration_images)
    feeds = [{"image": (pixels[None] - np.float32(INPUT_MEAN)) / INPUT_SCALE} for pixels in all_pixels]
    module = _ChannelsLastNetwork(network, output_names)
    model = quantise_module(module, feeds, output_names, InputEncoding(1 / INPUT_SCALE, INPUT_MEAN))
    onnx.helper.set_model_props(model, {FORMAT_KEY: BASE_NETWORK_FORMAT, "embeddings": network.embedding_name})
    return model


def add_alpha_channel(convolution: nn.Module) -> nn.Conv2d:
    """Return a first layer with a fourth, unused input channel, which puts it on the runtime's fast path."""
    state = convolution.state_dict()
    state["weight"] = functional.pad(state["weight"], (0, 0, 0, 0, 0, 1))
    widened = nn.Conv2d(4, len(state["weight"]), 3, 2, 1, bias="bias" in state)
    widened.load_state_dict(state)
    return widened


def quantise_module(
    module: nn.Module, feeds: list[dict[str, Array]], output_names: Sequence[str], input_encoding: InputEncoding
) -> onnx.ModelProto:
    """Trace `module`, whose inputs are channels last, and quantise it with the activation ranges of `feeds`.

    The result's input `image` is a (1, H, W, 4) uint8 BGRA image. Convolutions get fixed activation ranges, and the
    activations of matrix products are quantised at run time.
    """
    import_onnx_runtime()
    from onnxruntime import quantization

    with _silence_exporters(), tempfile.TemporaryDirectory() as directory, torch.no_grad():
        path = Path(directory, "network.onnx")
        torch.onnx.export(
            module.eval(),
            tuple(map(torch.from_numpy, feeds[0].values())),
            path,
            input_names=list(feeds[0]),
            output_names=list(output_names),
            dynamic_axes={name: {1: f"{name} height", 2: f"{name} width"} for name in feeds[0]},
            opset_version=OPSET_VERSION,
            dynamo=False,
        )
        graph = onnx.load(path).graph
        remaining_feeds = iter(feeds)
        scale = np.array(input_encoding.scale, np.float32)
        input_range = {"scale": scale, "zero_point": np.array(input_encoding.zero_point, np.uint8)}
        quantization.quantize_static(
            path,
            path,
            SimpleNamespace(get_next=lambda: next(remaining_feeds, None)),
            per_channel=True,
            reduce_range=True,  # See WEIGHT_LEVEL_COUNT.
            activation_type=quantization.QuantType.QUInt8,
            op_types_to_quantize=STATIC_OPERATORS,
            nodes_to_exclude=[node.name for node in graph.node if re.search(UNCALIBRATED_NODE_PATTERN, node.name)],
            extra_options={
                "CalibMovingAverage": True,
                "CalibMovingAverageConstant": 0.1,
                "TensorQuantOverrides": {_find_consumer(graph, "image").output[0]: [input_range]},
            },
        )
        if any(node.op_type == "MatMul" for node in graph.node):
            quantization.quantize_dynamic(path, path, ["MatMul"], per_channel=True, reduce_range=True)
        model = onnx.load(path)
    _remove_input_quantisation(model.graph)
    return model


@contextmanager
def _silence_exporters() -> Iterator[None]:
    """The tracer warns of each shape that it reads, and the quantiser logs advice on the root logger."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(logging.NOTSET)


def _remove_input_quantisation(graph: onnx.GraphProto) -> None:
    """Make the input uint8. The quantised input equals the pixels, so no conversion is needed."""
    transpose = _find_consumer(graph, "image")
    quantiser = _find_consumer(graph, transpose.output[0])
    transpose.output[0] = quantiser.output[0]
    graph.node.remove(quantiser)
    graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.UINT8
    del graph.value_info[:]


def _find_consumer(graph: onnx.GraphProto, tensor_name: str) -> onnx.NodeProto:
    return next(node for node in graph.node if tensor_name in node.input)
