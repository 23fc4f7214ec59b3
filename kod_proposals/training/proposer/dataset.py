"""The training examples as tensors of one size on the training device."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

from kod_proposals.core.array_types import Array, Ids, Indices
from kod_proposals.errors import InputError
from kod_proposals.training.device import get_device
from kod_proposals.training.examples import NO_INSTANCE_ID, Example

IMAGE_SIZE_PX = 576
REGION_SIZE_PX = 384
PEOPLE_SIZE_PX = 144
MAX_OBJECT_COUNT = 64
PADDING_TRUST = -1.0  # The trust of a row of `boxes` that holds no object.
PARTNER_COUNT = 8
MIN_SHARED_INSTANCE_COUNT = 2
CHUNK_SIZE = 512


class Dataset(NamedTuple):
    """N examples, each stretched to a square, with M = MAX_OBJECT_COUNT rows of objects."""

    images: Tensor  # (N, IMAGE_SIZE_PX, IMAGE_SIZE_PX, 3) uint8, BGR.
    regions: Tensor  # (N, REGION_SIZE_PX, REGION_SIZE_PX) uint8: row + 1 on each object's mask.
    people: Tensor  # (N, PEOPLE_SIZE_PX, PEOPLE_SIZE_PX, 2) uint8: 255 on persons and on faces.
    has_people_labels: Tensor  # (N,) bool.
    corners: Tensor  # (N, M, 4): left, top, right and bottom, from 0 to 1.
    trust: Tensor  # (N, M).
    is_person: Tensor  # (N, M) bool.
    instance_ids: Tensor  # (N, M): equal for the views of one object, or NO_INSTANCE_ID.
    extents: Tensor  # (N, 2): the original width and height over the longer of the two.
    weights: Tensor  # (N,): proportional to the probability of being sampled.
    partners: Tensor  # (N, PARTNER_COUNT): indices of examples that show the same objects, or the own index.

    def sample_pairs(self, pair_count: int) -> Tensor:
        """Return 2 * `pair_count` example indices. Entries 2k and 2k + 1 show the same objects."""
        first = torch.multinomial(self.weights, pair_count, replacement=True)
        second = self.partners[first, torch.randint_like(first, PARTNER_COUNT)]
        return torch.stack([first, second], 1).flatten()


def build_dataset(examples: Sequence[Example]) -> Dataset:
    """Resize and pad `examples`, and copy them to the device. Each takes 1.2 MB."""
    chunks = []
    with ThreadPoolExecutor() as pool:
        for start in range(0, len(examples), CHUNK_SIZE):
            indices = range(start, min(start + CHUNK_SIZE, len(examples)))
            rows = list(pool.map(lambda index: _to_row(examples[index], index), indices))
            chunks.append(
                {key: torch.from_numpy(np.stack([row[key] for row in rows])).to(get_device()) for key in rows[0]}
            )
    if not any((chunk["trust"] > 0).any() for chunk in chunks):
        raise InputError(f"none of the {len(examples)} images has a labelled object to train on")
    columns = {key: torch.cat([chunk.pop(key) for chunk in chunks]) for key in list(chunks[0])}
    partners = _find_partners(columns["instance_ids"].cpu().numpy())
    return Dataset(**columns, partners=torch.from_numpy(partners).to(get_device()))


def _to_row(example: Example, index: int) -> dict[str, Array]:
    size = np.array(example.image.shape[1::-1], np.float32)
    corners = np.hstack([example.boxes[:, :2], example.boxes[:, :2] + example.boxes[:, 2:]]) / np.tile(size, 2)
    instance_ids = example.instance_ids
    if instance_ids is None:
        # Negative ids are unique to this example, and cannot collide with the given ones.
        instance_ids = NO_INSTANCE_ID - 1 - index * MAX_OBJECT_COUNT - np.arange(len(corners))
    regions = cv2.resize(example.regions, (REGION_SIZE_PX,) * 2, interpolation=cv2.INTER_NEAREST_EXACT)
    people = np.zeros((1, 1, 2), np.uint8) if example.people is None else example.people
    return {
        "images": cv2.resize(example.image, (IMAGE_SIZE_PX,) * 2, interpolation=cv2.INTER_CUBIC),
        "regions": np.where(regions <= MAX_OBJECT_COUNT, regions, 0).astype(np.uint8),
        "people": cv2.resize(people, (PEOPLE_SIZE_PX,) * 2, interpolation=cv2.INTER_AREA),
        "has_people_labels": np.array(example.people is not None),
        "corners": _pad_rows(corners.astype(np.float32), 0),
        "trust": _pad_rows(example.trust.astype(np.float32), PADDING_TRUST),
        "is_person": _pad_rows(example.is_person, False),
        "instance_ids": _pad_rows(instance_ids.astype(np.int64), NO_INSTANCE_ID),
        "extents": size / size.max(),
        "weights": np.array(example.weight, np.float32),
    }


def _pad_rows(values: Array, fill_value: float) -> Array:
    padded = np.full((MAX_OBJECT_COUNT, *values.shape[1:]), fill_value, values.dtype)
    padded[: len(values)] = values[:MAX_OBJECT_COUNT]
    return padded


def _find_partners(instance_ids: Ids) -> Indices:
    """For each example, draw other examples that share instances with it. One without any is its own partner."""
    indices_by_instance = defaultdict(list)
    for index, row in zip(*np.nonzero(instance_ids > NO_INSTANCE_ID), strict=True):
        indices_by_instance[instance_ids[index, row]].append(index)
    random = np.random.default_rng(0)
    partners = np.empty((len(instance_ids), PARTNER_COUNT), np.int64)
    for index, own_ids in enumerate(instance_ids):
        counts = Counter(other for instance_id in own_ids for other in indices_by_instance.get(instance_id, []))
        others = [other for other, count in counts.items() if count >= MIN_SHARED_INSTANCE_COUNT and other != index]
        partners[index] = random.choice(others or [index], PARTNER_COUNT)
    return partners
