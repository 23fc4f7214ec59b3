"""OWL-ViT (Minderer et al., 2022), an open-vocabulary detector, prompted for household objects, fixtures and people."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from kod_proposals.core.array_types import Boxes, FloatArray, Scores
from kod_proposals.core.boxes import clip_boxes, non_max_suppression
from kod_proposals.training.device import enable_mixed_precision, get_device

OWL_MODEL = "google/owlvit-base-patch32"
CLIP_MEAN_RGB = (0.4815, 0.4578, 0.4082)
CLIP_DEVIATION_RGB = (0.2686, 0.2613, 0.2758)
MAX_DETECTION_COUNT = 120
SUPPRESSION_OVERLAP = 0.6
CERTAIN_CONFIDENCE = 0.7  # This confidence maps to an object score of 1.
PROMPT_GROUPS = {
    "objects": """
        chair, office chair, stool, armchair, television, computer monitor, laptop, computer, keyboard, computer mouse,
        mouse pad, printer, speaker, telephone, cell phone, remote control, camera, headphones, radio, router,
        power strip, charger, clock, lamp, fan, candle, book, magazine, notebook, sheet of paper, binder, envelope,
        sign, poster, picture frame, calendar, whiteboard, pen, scissors, stapler, tape, box, cardboard box, carton,
        packet, basket, bucket, trash can, container, tray, bag, backpack, suitcase, shoe, hat, jacket, cloth, pillow,
        towel, paper towel roll, tissue box, bottle, can, jar, cup, mug, drinking glass, bowl, plate, pot, pan, kettle,
        pitcher, teapot, coffee maker, toaster, microwave, blender, knife, spoon, cutting board, sponge, brush,
        soap dispenser, fruit, bread, vase, potted plant, toy, ball, teddy bear, figurine, tool, guitar, umbrella,
        bicycle, motorcycle, toothbrush, tube, toilet paper, hair dryer, glasses, wallet, keys, game controller
    """,
    "furniture": """
        table, desk, countertop, cabinet, drawer, door, shelf, sofa, bed, window, wall, floor, curtain, carpet,
        refrigerator, oven
    """,
    "fixtures": """
        door handle, cabinet handle, ceiling light, sink, faucet, radiator, light switch, power outlet, toilet, bathtub,
        shower head, towel rail, air vent
    """,
    "persons": "person",
    "faces": "human face",
}


class ScoredBoxes(NamedTuple):
    """(N, 4) boxes as x, y, width and height in pixels, and their (N,) scores."""

    boxes: Boxes
    scores: Scores


class Detections(NamedTuple):
    """What the detector finds in one image."""

    objects: ScoredBoxes  # Scored on the scale of the proposer's scores.
    fixtures: ScoredBoxes  # Scored by the probability of a fixture, less that of the most probable object.
    persons: ScoredBoxes
    faces: ScoredBoxes


def get_prompts(group: str) -> list[str]:
    """Return the text queries of one of PROMPT_GROUPS."""
    return [f"a photo of a {name.strip()}" for name in PROMPT_GROUPS[group].split(",")]


class OwlVit:
    """`model` is an `OwlViTForObjectDetection`, and `queries` are the embeddings of all prompts, in order."""

    def __init__(self, model: Any, queries: Tensor) -> None:
        self._model = model.to(get_device()).eval()
        self._model.box_bias = self._model.box_bias.to(get_device())
        self.queries = queries.to(get_device())

    @classmethod
    def download(cls) -> "OwlVit":
        """Load OWL_MODEL from the model hub or its local cache."""
        from transformers import AutoTokenizer, OwlViTForObjectDetection

        model = OwlViTForObjectDetection.from_pretrained(OWL_MODEL).eval()
        prompts = [prompt for group in PROMPT_GROUPS for prompt in get_prompts(group)]
        tokens = AutoTokenizer.from_pretrained(OWL_MODEL)(prompts, padding=True, return_tensors="pt")
        with torch.no_grad():
            return cls(model, model.owlvit.text_projection(model.owlvit.text_model(**tokens).pooler_output))

    @torch.no_grad()
    def detect(self, images: Tensor, side_px: int) -> list[Detections]:
        """Detect in (B, 3, H, W) BGR images, each resized to a square of `side_px`, a multiple of 32."""
        rgb = functional.interpolate(images.flip(1), (side_px, side_px), mode="bicubic") / 255
        pixels = (rgb - rgb.new_tensor(CLIP_MEAN_RGB)[:, None, None]) / rgb.new_tensor(CLIP_DEVIATION_RGB)[
            :, None, None
        ]
        with enable_mixed_precision():
            grid = self._model.image_embedder(pixel_values=pixels, interpolate_pos_encoding=True)[0].float()
        features = grid.flatten(1, 2)
        probabilities = self._model.class_predictor(features, self.queries.expand(len(grid), -1, -1))[0].sigmoid()
        centres, sizes = self._model.box_predictor(features, grid, True).chunk(2, 2)
        unit_boxes = torch.cat([centres - sizes / 2, sizes], 2).double().cpu().numpy()
        all_boxes = clip_boxes(unit_boxes, 1, 1) * np.tile(images.shape[:1:-1], 2)
        return [_decode_detections(*pair) for pair in zip(all_boxes, probabilities.cpu().numpy(), strict=True)]


def _decode_detections(boxes: Boxes, probabilities: FloatArray) -> Detections:
    group_ends = np.cumsum([len(get_prompts(group)) for group in PROMPT_GROUPS])
    objects, _, fixtures, persons, faces = np.hsplit(probabilities, group_ends[:-1])
    best_object = objects.max(1)
    best_other = probabilities[:, group_ends[0] :].max(1)
    # An unknown object is slightly similar to many prompts. A box that is as similar to another group loses half.
    confidences = np.linalg.norm(objects, axis=1) * best_object / (best_object + best_other + 1e-9)

    def suppress_overlaps(scores: Scores) -> ScoredBoxes:
        rows = non_max_suppression(boxes, scores, SUPPRESSION_OVERLAP, MAX_DETECTION_COUNT)
        return ScoredBoxes(boxes[rows], scores[rows])

    return Detections(
        objects=suppress_overlaps(np.minimum(confidences / CERTAIN_CONFIDENCE, 1) ** 0.6),
        fixtures=suppress_overlaps(fixtures.max(1) - best_object),
        persons=suppress_overlaps(persons[:, 0]),
        faces=suppress_overlaps(faces[:, 0]),
    )
