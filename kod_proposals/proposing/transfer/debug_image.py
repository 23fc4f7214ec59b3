"""The image of `kod propose --explain`: a query's neighbours, their transferred boxes, and the proposals."""

from pathlib import Path

import cv2
import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from kod_proposals.core.array_types import BgrImage, Boxes
from kod_proposals.core.atomic_write import make_file_signature, write_atomically
from kod_proposals.core.images import resize_to_working_resolution
from kod_proposals.errors import InputError
from kod_proposals.parameters import ProposerParameters
from kod_proposals.proposing.transfer.method import TransferProposalMethod
from kod_proposals.proposing.transfer.retrieval_features import make_thumbnail

MAX_NEIGHBOUR_COUNT = 5
MAX_PROPOSAL_COUNT = 10
TILE_SIZE_PX = (200, 150)
TILE_BORDER_PX = 2
LARGE_TILE_SIZE_PX = (2 * (TILE_SIZE_PX[0] + TILE_BORDER_PX), 2 * (TILE_SIZE_PX[1] + TILE_BORDER_PX))
LINE_WIDTH_PX = 2
NEIGHBOUR_BOX_BGR = (255, 200, 0)
TRANSFERRED_BOX_BGR = (0, 200, 255)
PROPOSAL_BOX_BGR = (0, 255, 0)
FILE_SIGNATURE = make_file_signature("propose")


def _draw_tile(
    image: BgrImage, normalised_boxes: Boxes, size: tuple[int, int], colour: tuple[int, int, int]
) -> BgrImage:
    """Return `image` resized to `size` (width, height), with its boxes drawn and a white border added."""
    tile = cv2.resize(image, size, interpolation=cv2.INTER_AREA)
    for box in (normalised_boxes * np.tile(size, 2)).astype(int).tolist():
        cv2.rectangle(tile, box, colour, LINE_WIDTH_PX)
    border = (TILE_BORDER_PX, TILE_BORDER_PX)
    return np.pad(tile, (border, border, (0, 0)), constant_values=255)


def _render_debug_image(image: BgrImage, method: TransferProposalMethod) -> BgrImage:
    thumbnail = make_thumbnail(image)
    neighbours = method.find_neighbours(thumbnail)
    columns = []
    for neighbour in neighbours[:MAX_NEIGHBOUR_COUNT]:
        neighbour_thumbnail = method.read_neighbour_thumbnail(neighbour)
        neighbour_tile = _draw_tile(neighbour_thumbnail, neighbour.boxes, TILE_SIZE_PX, NEIGHBOUR_BOX_BGR)
        transferred_boxes = neighbour.boxes if neighbour.warped_boxes is None else neighbour.warped_boxes
        query_tile = _draw_tile(image, transferred_boxes, TILE_SIZE_PX, TRANSFERRED_BOX_BGR)
        columns.append(np.vstack([neighbour_tile, query_tile]))
    proposals = method.select_proposals(image, thumbnail, neighbours)
    proposal_boxes = proposals.boxes[:MAX_PROPOSAL_COUNT] / np.tile(image.shape[1::-1], 2)
    columns.append(_draw_tile(image, proposal_boxes, LARGE_TILE_SIZE_PX, PROPOSAL_BOX_BGR))
    return np.hstack(columns)


def write_debug_image(image: BgrImage, parameters: ProposerParameters, path: Path) -> None:
    """Write a PNG file that explains the proposals for `image`.

    On the left, each of the nearest neighbours is above the query with its boxes. On the right are the best proposals.
    """
    if parameters.method != "transfer" or path.suffix.lower() != ".png":
        raise InputError(
            f"--explain needs --method transfer and a .png file; got --method {parameters.method} and {path}"
        )
    method = TransferProposalMethod(parameters)
    debug_image = _render_debug_image(resize_to_working_resolution(image), method)
    metadata = PngInfo()
    metadata.add_text("Comment", FILE_SIGNATURE)
    with write_atomically(path, FILE_SIGNATURE) as temporary_path:
        Image.fromarray(debug_image[..., ::-1]).save(temporary_path, pnginfo=metadata)
