"""Photometric augmentation: blur, lighting, night cameras and sensor noise."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from kod_proposals.training.device import get_device

BLUR_RADIUS_PX = 5
DEFOCUS_PROBABILITY = 0.25
MOTION_BLUR_PROBABILITY = 0.25
DIM_LIGHT_PROBABILITY = 0.08
NIGHT_CAMERA_PROBABILITY = 0.1
MAX_NOISE_DEVIATION = 0.03  # Of the range from black to white.
MAX_NIGHT_NOISE_DEVIATION = 0.045


def sample_uniform(low: float, high: float, *shape: int) -> Tensor:
    """Draw uniform values from `low` to `high` on the training device."""
    return torch.empty(shape, device=get_device()).uniform_(low, high)


def apply_camera_effects(images: Tensor) -> Tensor:
    """Degrade (B, 3, S, S) BGR images with values from 0 to 255. Views 2k and 2k + 1 share the type of camera."""
    count = len(images)
    is_night = sample_uniform(0, 1, count // 2, 1, 1, 1).repeat_interleave(2, 0) < NIGHT_CAMERA_PROBABILITY
    values = _blur_images(images) / 255

    # A night camera is monochrome, and its spectral response differs from the eye's.
    channel_weights = (3 * is_night * sample_uniform(0, 1, count, 3, 1, 1)).softmax(1)
    grey = (values * channel_weights).sum(1, keepdim=True)
    values = grey + (values - grey) * (sample_uniform(0.6, 1.25, count, 1, 1, 1) * ~is_night)
    log_gamma = sample_uniform(-0.35, 0.35, count, 1, 1, 1) - is_night * sample_uniform(0, 0.5, count, 1, 1, 1)
    values = values.clamp(0, 1) ** log_gamma.exp()

    is_dim = sample_uniform(0, 1, count, 1, 1, 1) < DIM_LIGHT_PROBABILITY
    log_tint = sample_uniform(-0.1, 0.1, count, 3, 1, 1) * (1 + 2 * is_dim) * ~is_night
    gains = log_tint.exp() * sample_uniform(0.6, 1.25, count, 1, 1, 1) * torch.where(is_dim, 0.35, 1)
    shading = functional.interpolate(sample_uniform(0.8, 1.2, count, 1, 3, 3), images.shape[2:], mode="bilinear")
    values = values * gains * shading + sample_uniform(-0.03, 0.06, count, 1, 1, 1)

    noise = torch.randn_like(values)
    strengths = sample_uniform(0, 1, count, 1, 1, 1)
    deviations = torch.where(is_night, MAX_NIGHT_NOISE_DEVIATION * strengths, MAX_NOISE_DEVIATION * strengths**3)
    values = values + torch.where(is_night, noise[:, :1], noise) * deviations
    return (255 * values.clamp(0, 1)).round().contiguous(memory_format=torch.channels_last)


def _blur_images(images: Tensor) -> Tensor:
    """Convolve each image with an oriented Gaussian, which is narrow unless defocus or motion blur is drawn."""
    shape = (len(images), 1, 1, 1)
    angles = sample_uniform(0, math.pi, *shape)
    widths = torch.where(sample_uniform(0, 1, *shape) < DEFOCUS_PROBABILITY, sample_uniform(0.4, 1.3, *shape), 0.25)
    lengths = torch.where(sample_uniform(0, 1, *shape) < MOTION_BLUR_PROBABILITY, sample_uniform(1, 4, *shape), widths)
    offsets = torch.arange(-BLUR_RADIUS_PX, BLUR_RADIUS_PX + 1.0, device=images.device)
    along = offsets * angles.cos() + offsets[:, None] * angles.sin()
    across = offsets[:, None] * angles.cos() - offsets * angles.sin()
    kernels = (-0.5 * ((along / lengths) ** 2 + (across / widths) ** 2)).exp()
    kernels = (kernels / kernels.sum((2, 3), keepdim=True)).repeat_interleave(3, 0)
    planes = functional.pad(images, (BLUR_RADIUS_PX,) * 4, "replicate").flatten(0, 1)[None]
    return functional.conv2d(planes, kernels, groups=len(kernels)).reshape(images.shape)
