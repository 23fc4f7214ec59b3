"""SAM 2.1 (Ravi et al., 2024), which gives the masks of boxed objects."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from kod_proposals.core.array_types import BoolArray, Boxes, FloatArray, IntArray
from kod_proposals.core.boxes import compute_areas, expand_boxes, iou
from kod_proposals.training.device import enable_mixed_precision, get_device
from kod_proposals.training.proposer.vision_transformer import IMAGENET_DEVIATION_BGR, IMAGENET_MEAN_BGR

SAM_MODEL = "facebook/sam2.1-hiera-tiny"
INPUT_SIZE_PX = 640  # The model's own size is 1024, which takes three times as long.
BOX_MARGIN = 0.05  # A mask is cut to its box, enlarged by this fraction on each side.
MIN_BOX_OVERLAP = 0.65  # Of a mask's bounding box with its prompt.


def load_sam_config(name_or_directory: str = SAM_MODEL) -> Any:
    """Return the model's configuration for inputs of INPUT_SIZE_PX."""
    from transformers import Sam2Config

    config: Any = Sam2Config.from_pretrained(name_or_directory)
    config.prompt_encoder_config.image_size = INPUT_SIZE_PX
    config.vision_config.backbone_feature_sizes = [[INPUT_SIZE_PX // stride] * 2 for stride in (4, 8, 16)]
    return config


class Sam:
    """`model` is a `Sam2Model` with the configuration from `load_sam_config`."""

    def __init__(self, model: Any) -> None:
        self._model = model.to(get_device()).eval()

    @classmethod
    def download(cls) -> "Sam":
        """Load SAM_MODEL from the model hub or its local cache."""
        from transformers import Sam2Model

        return cls(Sam2Model.from_pretrained(SAM_MODEL, config=load_sam_config()))

    @torch.no_grad()
    def segment(self, images: Tensor, boxes_per_image: list[Boxes]) -> list[tuple[IntArray, Boxes]]:
        """Segment the (N, 4) boxes of each of the (B, 3, H, W) BGR `images`.

        Return, per image, an (H, W) uint16 image with row + 1 on each mask, and the masks' (N, 4) bounding boxes.
        Smaller objects lie on top. A mask that does not fit its box is left out, and keeps that box.
        """
        mean = images.new_tensor(IMAGENET_MEAN_BGR)[:, None, None]
        deviation = images.new_tensor(IMAGENET_DEVIATION_BGR)[:, None, None]
        pixels = functional.interpolate(((images - mean) / deviation).flip(1), INPUT_SIZE_PX, mode="bilinear")
        prompts = np.zeros((len(images), max(1, *map(len, boxes_per_image)), 4))
        for prompt, boxes in zip(prompts, boxes_per_image, strict=True):
            prompt[: len(boxes)] = _to_corners(boxes) * INPUT_SIZE_PX / np.tile(images.shape[:1:-1], 2)
        with enable_mixed_precision():
            output = self._model(pixels, input_boxes=images.new_tensor(prompts), multimask_output=False)
        logits_per_image = output.pred_masks[:, :, 0].float()
        return [
            _paint_masks(functional.interpolate(logits[None], images.shape[2:], mode="bilinear")[0] > 0, boxes)
            for logits, boxes in zip(logits_per_image, boxes_per_image, strict=True)
        ]


def _to_corners(boxes: Boxes) -> FloatArray:
    return np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])


def _paint_masks(masks: Tensor, boxes: Boxes) -> tuple[IntArray, Boxes]:
    if not len(boxes):
        return np.zeros(masks.shape[1:], np.uint16), boxes
    limits = torch.from_numpy(_to_corners(expand_boxes(boxes, BOX_MARGIN))).to(masks.device)
    xs = torch.arange(masks.shape[2], device=masks.device) + 0.5
    ys = torch.arange(masks.shape[1], device=masks.device) + 0.5
    is_inside_x = (xs > limits[:, :1]) & (xs < limits[:, 2:3])
    is_inside_y = (ys > limits[:, 1:2]) & (ys < limits[:, 3:])
    masks = masks[: len(boxes)] & is_inside_x[:, None] & is_inside_y[..., None]
    left, width = _find_spans(masks.any(1).cpu().numpy())
    top, height = _find_spans(masks.any(2).cpu().numpy())
    mask_boxes = np.column_stack([left, top, width, height]).astype(float)
    fits = (iou(mask_boxes, boxes).diagonal() >= MIN_BOX_OVERLAP) & masks.any((1, 2)).cpu().numpy()
    priorities = torch.from_numpy(fits / (1 + compute_areas(boxes))).float().to(masks.device)
    best_priorities, rows = (masks * priorities[:, None, None]).max(0)
    regions = ((rows + 1) * (best_priorities > 0)).short().cpu().numpy().astype(np.uint16)
    return regions, np.where(fits[:, None], mask_boxes, boxes)


def _find_spans(flags: BoolArray) -> tuple[IntArray, IntArray]:
    """Return the index of the first True in each row, and the length up to the last True."""
    starts = flags.argmax(1)
    return starts, flags.shape[1] - flags[:, ::-1].argmax(1) - starts
