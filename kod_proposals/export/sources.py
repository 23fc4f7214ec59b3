"""The sources of an export: a store, or the output directory of a run."""

import json
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple, Protocol, TypeAlias

import cv2
import numpy as np

from kod_proposals.codecs.image import read_image
from kod_proposals.core.array_types import GreyImage
from kod_proposals.errors import InputError
from kod_proposals.geometry import CameraFrameLocation
from kod_proposals.inventory.inventory import Inventory
from kod_proposals.inventory.records import Trajectory
from kod_proposals.masks import DEFAULT_MASK
from kod_proposals.observation import person_filter
from kod_proposals.observation.views import View
from kod_proposals.results.run_reader import read_run_results
from kod_proposals.results.serialisation import JsonObject, serialise_stored_candidate, serialise_view

ObjectRecord: TypeAlias = JsonObject
"""An object with its best view, in the form of an entry of candidates.json."""

REQUIRED_FIELDS = {"id", "score", "name", "box", "crop_box", "crop", "mask", "other_views"}


class ExportCrop(NamedTuple):
    """One view of an object."""

    file_name: str
    jpeg: bytes
    mask: GreyImage  # The size of the crop, and nonzero on the object.


class ExportSource(Protocol):
    """Read access to the objects that are exported."""

    def read_objects(self) -> list[ObjectRecord]:
        """Return all objects, best first."""

    def read_crops(self, record: ObjectRecord, limit: int) -> list[ExportCrop]:
        """Return at most `limit` views of an object, best first."""

    def read_trajectories(self) -> list[Trajectory]:
        """Return the cameras' trajectories."""


@contextmanager
def open_export_source(path: Path, allow_people: bool = False) -> Iterator[ExportSource]:
    """Open a store or a run's output directory. People in the crops are redacted unless `allow_people` is set."""
    if path.is_dir():
        yield _RunDirectorySource(path, allow_people)
    else:
        with closing(Inventory(path, read_only=True, allow_people=allow_people)) as inventory:
            yield _StoreSource(inventory)


class _StoreSource:
    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory

    def read_objects(self) -> list[ObjectRecord]:
        catalogue = self._inventory.catalogue()
        return [serialise_stored_candidate(candidate) | serialise_view(view) for candidate, view in catalogue]

    def read_crops(self, record: ObjectRecord, limit: int) -> list[ExportCrop]:
        try:
            views = self._inventory.views(record["id"], limit)
        except InputError:  # The object was forgotten during the export.
            return []
        return [ExportCrop(f"id{record['id']}-view{view.key}.jpg", view.jpeg, view.rasterise_mask()) for view in views]

    def read_trajectories(self) -> list[Trajectory]:
        return self._inventory.paths()


class _RunDirectorySource:
    def __init__(self, directory: Path, allow_people: bool) -> None:
        if not (directory / "candidates.json").is_file():
            raise InputError(f"{directory} is not the output directory of a run: it has no candidates.json")
        self._directory = directory
        self._redactor = None if allow_people else person_filter.redact_view

    def read_objects(self) -> list[ObjectRecord]:
        candidates = read_run_results(self._directory).candidates
        if not all(isinstance(candidate, dict) and candidate.keys() >= REQUIRED_FIELDS for candidate in candidates):
            raise InputError(
                f"{self._directory} is not as `kod run` wrote it: "
                f"a candidate lacks some of its fields ({', '.join(sorted(REQUIRED_FIELDS))})"
            )
        return candidates

    def read_crops(self, record: ObjectRecord, limit: int) -> list[ExportCrop]:
        view_entries = [record, *record["other_views"]][:limit]
        return [
            self._read_crop(view_entry, f"id{int(record['id'])}-view{view_number}.jpg")
            for view_number, view_entry in enumerate(view_entries, 1)
        ]

    def read_trajectories(self) -> list[Trajectory]:
        path = self._directory / "paths.json"
        if not path.exists():
            return []
        try:
            return [Trajectory(**fields) for fields in json.loads(path.read_bytes())["paths"]]
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path} is not as `kod run` wrote it: {error!r}") from error

    def _read_crop(self, view_entry: JsonObject, file_name: str) -> ExportCrop:
        """Read a crop and redact it, because the directory does not record whether it was checked for people."""
        crop_path = self._directory / "crops" / Path(view_entry["crop"]).name
        mask_path = self._directory / "crops" / Path(view_entry["mask"]).name
        view = View(
            frame=0,
            stamp=0,
            camera="",
            box=view_entry["box"],
            crop_box=view_entry["crop_box"],
            frame_side_px=0,
            mask=DEFAULT_MASK,
            quality=0,
            camera_location=CameraFrameLocation(),
            appearance=np.zeros(0),
            is_redacted=False,
            image=crop_path.read_bytes(),
            redactor=self._redactor,
        )
        return ExportCrop(file_name, view.jpeg, cv2.cvtColor(read_image(mask_path), cv2.COLOR_BGR2GRAY))
