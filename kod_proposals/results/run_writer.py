"""Writes the output directory of a run. candidates.json is moved in last, so it exists only in a complete result."""

import json
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

import numpy as np

from kod_proposals.codecs.image import encode_image
from kod_proposals.core.array_types import IntArray, RecordArray
from kod_proposals.core.atomic_write import STAGING_PREFIX, check_output_path
from kod_proposals.errors import InputError
from kod_proposals.inventory.inventory import Inventory
from kod_proposals.inventory.records import CandidateRecord, Change, Event
from kod_proposals.observation.views import View
from kod_proposals.results.serialisation import JsonObject, serialise_candidate, serialise_change, serialise_view
from kod_proposals.visualisation.report import REPORT_FILE_SIGNATURE, write_report

RESULTS_FORMAT_VERSION = 1
TRACK_COLUMNS = "frame,id,x,y,w,h,score,stamp"
# The pattern that identifies each file as this program's output, in the order in which the files are replaced.
FILE_SIGNATURES = {
    "tracks.csv": rf"\A{TRACK_COLUMNS}(,camera)?\n",
    "events.jsonl": r'\A\{"event": "\w+", "id": \d+, "frame": -?\d+, "stamp": ',
    "changes.json": r'\A\{"format": \d+, "changes"',
    "paths.json": r'\A\{"format": \d+, "paths"',
    "report.html": REPORT_FILE_SIGNATURE,
    "candidates.json": r'\A\{"format": \d+, (.*, )?"candidates": \[\n',
}
CROP_FILE_PATTERN = re.compile(r"id\d+-(view|place)\d+(\.jpg|-mask\.png)")

FrameNumbers: TypeAlias = dict[int, int]
"""Frame numbers by stamp in nanoseconds."""


def check_output_directory(directory: Path) -> None:
    """Create `directory`. Raises `InputError` if a result would replace a file that no run wrote."""
    for file_name, signature in FILE_SIGNATURES.items():
        check_output_path(directory / file_name, signature)
    _check_crop_ownership(directory)


def _check_crop_ownership(directory: Path) -> None:
    """Raise `InputError` if a file in `crops` is named like a crop, but the earlier result does not list it."""
    if (directory / "tracks.csv").exists() and not (directory / "candidates.json").exists():
        return  # A run was killed while it replaced the crops, so no file lists them.
    listed_names = set[str]()
    for name in ("candidates.json", "events.jsonl", "changes.json"):
        if (directory / name).exists():
            text = (directory / name).read_text(errors="replace")
            listed_names.update(match[0] for match in CROP_FILE_PATTERN.finditer(text))
    # changes.json lists a view's JPEG but not its mask.
    listed_names |= {name.replace(".jpg", "-mask.png") for name in listed_names}
    for path in directory.glob("crops/*"):
        if CROP_FILE_PATTERN.fullmatch(path.name) and path.name not in listed_names:
            raise InputError(f"{path} is not from an earlier run of this command; move it, or write elsewhere")


def write_run_results(
    inventory: Inventory, directory: Path, title: str, frame_numbers: FrameNumbers | None = None, **metadata: object
) -> int:
    """Write the results of `inventory`, and return the number of candidates.

    Only the files of an earlier run in `directory` are replaced. `frame_numbers` overrides the inventory's own frame
    numbers. `metadata` is added to the header of candidates.json.
    """
    check_output_directory(directory)
    with (
        _create_staging_directory(directory) as staging_directory,
        inventory.open_export_snapshot(staging_directory) as snapshot,
    ):
        writer = _ResultWriter(snapshot, staging_directory, frame_numbers or {})
        candidate_count = writer.write_files(title, metadata, include_changes=bool(inventory.path))
        _replace_results(staging_directory, directory)
    return candidate_count


@contextmanager
def _create_staging_directory(output_directory: Path) -> Iterator[Path]:
    """Yield a temporary directory inside `output_directory`, after removing those that killed runs have left."""
    for stale_crop_directory in output_directory.glob(f"{STAGING_PREFIX}*/crops"):
        if all(CROP_FILE_PATTERN.fullmatch(path.name) for path in stale_crop_directory.iterdir()):
            shutil.rmtree(stale_crop_directory.parent)
    with tempfile.TemporaryDirectory(prefix=STAGING_PREFIX, dir=output_directory) as name:
        yield Path(name)


def _replace_results(staging_directory: Path, output_directory: Path) -> None:
    """Move the staged files into `output_directory`, and delete the earlier run's other files."""
    crop_directory = output_directory / "crops"
    crop_directory.mkdir(exist_ok=True)
    (output_directory / "candidates.json").unlink(missing_ok=True)
    (output_directory / "tracks.csv").touch()  # Signals an incomplete result to `_check_crop_ownership`.
    for old_path in crop_directory.iterdir():
        if CROP_FILE_PATTERN.fullmatch(old_path.name):
            old_path.unlink()
    for staged_path in (staging_directory / "crops").iterdir():
        staged_path.replace(crop_directory / staged_path.name)
    for file_name in FILE_SIGNATURES:
        if (staging_directory / file_name).exists():
            (staging_directory / file_name).replace(output_directory / file_name)
        else:
            (output_directory / file_name).unlink(missing_ok=True)


class _ResultWriter:
    """Writes all result files into an empty directory."""

    def __init__(self, inventory: Inventory, directory: Path, frame_numbers: FrameNumbers) -> None:
        self._inventory = inventory
        self._directory = directory
        self._frame_numbers = frame_numbers
        self._cameras = sorted({camera for run in inventory.runs() for camera in run.frames})
        (directory / "crops").mkdir()

    def write_files(self, title: str, metadata: dict[str, object], include_changes: bool) -> int:
        """Return the number of candidates."""
        candidates = self._write_tracks_and_views()
        with (self._directory / "events.jsonl").open("w") as file:
            for event in self._inventory.events():
                print(json.dumps(self._export_event(event)), file=file)
        changes = [self._export_change(change) for change in self._inventory.changes()]
        if include_changes:
            self._write_json("changes.json", {"changes": changes})
        trajectories = self._inventory.paths()
        if trajectories:
            self._write_json("paths.json", {"paths": [trajectory._asdict() for trajectory in trajectories]})
        write_report(self._directory / "report.html", title, candidates, trajectories, changes)
        self._write_candidates(candidates, metadata)
        return len(candidates)

    def _write_json(self, file_name: str, content: JsonObject) -> None:
        (self._directory / file_name).write_text(json.dumps({"format": RESULTS_FORMAT_VERSION} | content) + "\n")

    def _write_candidates(self, candidates: list[JsonObject], metadata: dict[str, object]) -> None:
        """Write candidates.json, with one line for each candidate."""
        header = {"format": RESULTS_FORMAT_VERSION} | metadata | {"cameras": self._cameras}
        header_members = json.dumps(header)[1:-1]
        lines = ",\n".join(map(json.dumps, candidates))
        (self._directory / "candidates.json").write_text(f'{{{header_members}, "candidates": [\n{lines}\n]}}\n')

    def _write_tracks_and_views(self) -> list[JsonObject]:
        """Write tracks.csv and the candidates' crops, and return the entries of candidates.json."""
        has_camera_column = len(self._cameras) > 1
        entries = []
        with (self._directory / "tracks.csv").open("w") as file:
            print(f"{TRACK_COLUMNS},camera" if has_camera_column else TRACK_COLUMNS, file=file)
            for candidate in self._inventory.ranking():
                sightings = self._read_sightings(candidate.id)
                for camera, rows in sightings.items():
                    camera_index = self._cameras.index(camera)
                    file.writelines(_format_track_rows(candidate.id, rows, camera_index if has_camera_column else None))
                entries.append(self._export_candidate(candidate, sightings))
        return entries

    def _read_sightings(self, candidate_id: int) -> dict[str, RecordArray]:
        """Return `Inventory.sightings`, with the frame numbers of the output."""
        sightings = self._inventory.sightings(candidate_id)
        if self._frame_numbers:
            for rows in sightings.values():
                stamps_and_frames = zip(rows["stamp"].tolist(), rows["frame"].tolist(), strict=True)
                rows["frame"] = [self._frame_numbers.get(stamp_ns, frame) for stamp_ns, frame in stamps_and_frames]
        return sightings

    def _export_candidate(self, candidate: CandidateRecord, sightings: dict[str, RecordArray]) -> JsonObject:
        """Write the views of `candidate`, and return its entry."""
        views = self._inventory.views(candidate.id)
        best_view, *other_views = [self._export_view(candidate.id, view) for view in views]
        frame_ranges = _find_frame_ranges(sightings[best_view["camera"]]["frame"])
        return serialise_candidate(candidate) | best_view | {"other_views": other_views, "seen": frame_ranges}

    def _export_view(self, candidate_id: int, view: View) -> JsonObject:
        """Write the crop and the mask of `view` unless they exist, and return its entry."""
        stem = f"crops/id{candidate_id}-view{view.key}"
        crop_name = f"{stem}.jpg"
        mask_name = f"{stem}-mask.png"
        if not (self._directory / crop_name).exists():
            (self._directory / crop_name).write_bytes(view.jpeg)
            (self._directory / mask_name).write_bytes(encode_image(view.rasterise_mask(), ".png"))
        frame = self._frame_numbers.get(view.stamp, view.frame)
        return serialise_view(view) | {"frame": frame, "crop": crop_name, "mask": mask_name}

    def _export_change(self, change: Change) -> JsonObject:
        """Write the images of `change`, and return its entry."""
        return serialise_change(change, self._inventory.listed(change.id)) | {
            "before": self._export_change_image(change, change.before),
            "after": self._export_change_image(change, change.after),
        }

    def _export_change_image(self, change: Change, view: View | None) -> str | None:
        """Write `view` and return its relative path. A view without a key shows the location without the object."""
        if view is None:
            return None
        if view.key:
            return self._export_view(change.id, view)["crop"]
        file_name = f"crops/id{change.id}-place{change.run}.jpg"
        (self._directory / file_name).write_bytes(view.jpeg)
        return file_name

    def _export_event(self, event: Event) -> JsonObject:
        """Write the crop of `event`, if it has one, and return its entry."""
        entry: JsonObject = {
            "event": event.event,
            "id": event.id,
            "frame": self._frame_numbers.get(event.stamp, event.frame),
            "stamp": event.stamp / 1e9,
            "score": round(event.score, 4),
        }
        if event.change:
            entry |= {"from": event.change.origin, "to": event.change.destination}
        if event.crop:
            view_entry = self._export_view(event.id, event.crop)
            entry |= {f"view_{key}" if key in entry else key: value for key, value in view_entry.items()}
        if event.into:
            entry["into"] = event.into
        if event.run:
            entry["run"] = event.run
        return entry


def _format_track_rows(candidate_id: int, sightings: RecordArray, camera_index: int | None) -> list[str]:
    """Return lines of tracks.csv. Stamps are formatted from integers, because a float would lose nanoseconds."""
    camera_cell = "" if camera_index is None else f",{camera_index}"
    line_format = f"%d,{candidate_id},%.1f,%.1f,%.1f,%.1f,%.3f,%d.%09d{camera_cell}\n"
    seconds, nanoseconds = np.divmod(sightings["stamp"], 10**9)
    columns = [sightings["frame"], *sightings["box"].T, sightings["score"], seconds, nanoseconds]
    rows = zip(*(column.tolist() for column in columns), strict=True)
    return [line_format % row for row in rows]


def _find_frame_ranges(frames: IntArray) -> list[list[int]]:
    """Return the first and the last frame of each sequence of consecutive numbers in `frames` (N,)."""
    gap_indices = np.flatnonzero(np.diff(frames) != 1)
    first_frames = frames[np.append(0, gap_indices + 1)]
    last_frames = frames[np.append(gap_indices, -1)]
    return np.column_stack([first_frames, last_frames]).tolist()
