"""Selects the training device and its floating-point precision."""

from functools import cache

import numpy as np
import torch
from torch import Tensor, nn

from kod_proposals.core.array_types import BgrImage


@cache
def get_device() -> torch.device:
    """Return the first CUDA device if there is one, and otherwise the CPU."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def enable_mixed_precision() -> torch.autocast:
    """Return a context that computes in bfloat16 on a GPU, and in float32 on the CPU."""
    return torch.autocast(get_device().type, torch.bfloat16, enabled=get_device().type == "cuda")


def move_to_device(network: nn.Module) -> None:
    """Move `network` to the device, with the channels-last layout in which convolutions are fastest."""
    network.to(get_device()).to(memory_format=torch.channels_last)


def to_image_batch(images: list[BgrImage]) -> Tensor:
    """Stack (H, W, 3) BGR images into a (B, 3, H, W) float tensor on the device, with values from 0 to 255."""
    return torch.from_numpy(np.stack(images)).to(get_device()).permute(0, 3, 1, 2).float()
