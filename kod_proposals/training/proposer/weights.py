"""A network's weights as plain arrays (`proposer.npz`), from which training can continue."""

import hashlib
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import torch
from torch import Tensor

from kod_proposals.core.array_types import Array
from kod_proposals.errors import InputError
from kod_proposals.training.proposer.architecture import BACKBONE_MODEL, ProposerNetwork
from kod_proposals.training.proposer.fusion_network import FusionNetwork
from kod_proposals.training.proposer.vision_transformer import DINO_MODEL

WEIGHTS_FORMAT = 3  # That of a ProposerNetwork. Formats 1 and 2 hold a FusionNetwork.
MIN_HALF_PRECISION_SIZE = 4000  # Smaller arrays, such as batch statistics, can exceed the range of float16.
ROW_SCALE_SUFFIX = ".row_scales"


def download_state_dict(model_name: str) -> dict[str, Tensor]:
    """Return a model's weights from the model hub or its local cache."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    return load_file(hf_hub_download(model_name, "model.safetensors"))


def download_pretrained_network(variant_name: str) -> ProposerNetwork:
    """Return a network whose backbones are pretrained and whose other layers are seeded random values."""
    torch.manual_seed(0)
    network = ProposerNetwork(variant_name)
    network.load_backbone_weights(download_state_dict(BACKBONE_MODEL))
    if network.transformer:
        network.transformer.load_dino_weights(download_state_dict(DINO_MODEL))
    return network


def save_network(network: ProposerNetwork | FusionNetwork, path: Path) -> None:
    """Write a `proposer.npz` in the network's format."""
    arrays: dict[str, Any] = network.to_arrays() if isinstance(network, FusionNetwork) else _to_arrays(network)
    np.savez_compressed(path, **arrays)


def _to_arrays(network: ProposerNetwork) -> dict[str, Array]:
    """Return the transformer's matrices in 8 bits, as the ONNX file has them, and other large arrays in 16."""
    arrays: dict[str, Array] = {
        "format": np.array(WEIGHTS_FORMAT),
        "variant": np.array(network.variant_name),
        "embeddings": np.array(network.embedding_name),
    }
    for key, tensor in network.state_dict().items():
        values = tensor.cpu().numpy()
        if values.ndim == 2:
            row_scales = np.abs(values).max(1, keepdims=True) / 127 + 1e-12
            arrays[key] = np.rint(values / row_scales).astype(np.int8)
            arrays[key + ROW_SCALE_SUFFIX] = row_scales
        else:
            arrays[key] = values.astype(np.float16) if values.size >= MIN_HALF_PRECISION_SIZE else values
    return arrays


def load_network(path: Path) -> ProposerNetwork | FusionNetwork:
    """Read a `proposer.npz` of any format."""
    try:
        with np.load(path) as arrays:
            weights_format = int(arrays.get("format", 1))
            if weights_format > WEIGHTS_FORMAT:
                raise InputError(
                    f"{path} has format {weights_format}, from a newer version; this one reads up to {WEIGHTS_FORMAT}"
                )
            if weights_format < WEIGHTS_FORMAT:
                return FusionNetwork(arrays)
            network = ProposerNetwork(str(arrays["variant"]))
            network.embedding_name = str(arrays["embeddings"])
            state = {key: arrays[key] * arrays.get(key + ROW_SCALE_SUFFIX, 1) for key in network.state_dict()}
            network.load_state_dict({key: torch.as_tensor(values) for key, values in state.items()})
            return network
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, RuntimeError, EOFError, BadZipFile) as error:
        raise InputError(f"{path} is not a proposer.npz from `kod train`") from error


def load_teacher(path: Path) -> ProposerNetwork:
    """Read a network to distil from."""
    teacher = load_network(path)
    if isinstance(teacher, FusionNetwork):
        raise InputError(f"{path} is not from `--start imagenet`, so it cannot be distilled")
    return teacher


def compute_weights_digest(network: torch.nn.Module) -> str:
    """Return a short hash of all parameters and buffers."""
    tensors: list[Tensor] = list(network.state_dict().values())
    return hashlib.sha256(b"".join(tensor.cpu().numpy().tobytes() for tensor in tensors)).hexdigest()[:16]
