"""What the store has in the fixed frame: locations, paths, surveys and changes."""

import json
import zlib
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kod_proposals.codecs.image import decode_image
from kod_proposals.core.array_types import Array
from kod_proposals.geometry import CameraFrameLocation, CameraModel, Viewpoint
from kod_proposals.inventory.records import CandidateRecord, Change, ChangeKind, Trajectory
from kod_proposals.inventory.storage.scene_images import is_marked_checked
from kod_proposals.inventory.storage.store import Store
from kod_proposals.masks import DEFAULT_MASK
from kod_proposals.observation.views import View

MOST_POINTS, MOST_CHANGES = 50_000, 2000


class DepthKeyFrame(NamedTuple):
    viewpoint: Viewpoint
    depth: Array  # In metres.
    jpeg: bytes | None


def read_map_frame_id(store: Store) -> str:
    """The name of the fixed frame that lasts from run to run; empty if no run has had one."""
    return store.read_setting("map_frame")


def has_map_content(store: Store) -> bool:
    query = "SELECT EXISTS (SELECT 1 FROM locations WHERE lasting) OR EXISTS (SELECT 1 FROM surveys)"
    return bool(store.execute(query).fetchone()[0])


def reset_map(store: Store) -> None:
    """Delete all locations, surveys and paths."""
    store.write_setting("map_frame", "")
    for table in ("locations", "surveys", "paths"):
        store.execute(f"DELETE FROM {table}")


def read_goal(store: Store, listed: CandidateRecord) -> list[float] | None:
    query = "SELECT goal FROM locations WHERE candidate = ? AND location = ? AND lasting NOT NULL"
    row = store.execute(query, listed.id, json.dumps(listed.location)).fetchone()
    return row and json.loads(row[0])


def find_candidates_near(store: Store, position: Array, reach: float, limit: int) -> list[int]:
    """The announced candidates around a point of the map, nearest first."""
    near = "lasting AND x BETWEEN ?1 - ?3 AND ?1 + ?3 AND y BETWEEN ?2 - ?3 AND ?2 + ?3"
    query = f"SELECT id FROM locations JOIN candidates ON id = candidate WHERE {near} AND announced"
    rows = store.execute(f"{query} ORDER BY abs(x - ?1) + abs(y - ?2) LIMIT ?4", *position[:2].tolist(), reach, limit)
    return [candidate for (candidate,) in rows]


def add_trajectory_points(store: Store, frame_id: str, points: list[tuple[str, Array]]) -> None:
    if points:
        rows = [(store.run_number, frame_id, camera, *point.round(3).tolist()) for camera, point in points]
        store.execute_many("INSERT INTO paths VALUES (?, ?, ?, ?, ?, ?)", rows)
        store.execute("DELETE FROM paths WHERE rowid <= (SELECT max(rowid) FROM paths) - ?", MOST_POINTS)


def read_trajectories(store: Store, all_runs: bool) -> list[Trajectory]:
    found: dict[tuple[int, str, str], list[list[float]]] = {}
    for run, frame_id, camera, *point in store.execute(
        "SELECT * FROM paths WHERE run >= ?", 0 if all_runs else store.run_number
    ):
        found.setdefault((run, frame_id, camera), []).append(point)
    return [Trajectory(*name, points) for name, points in found.items()]


def add_depth_key_frame(store: Store, survey: DepthKeyFrame, most: int) -> int:
    """Return the key of the new row. A run keeps its newest."""
    lens, matrix = survey.viewpoint
    camera = json.dumps(
        [lens.image_shape, lens.camera_matrix.tolist(), lens.distortion.tolist(), lens.is_fisheye, matrix.tolist()]
    )
    row = store.run_number, camera, len(survey.depth), _encode_depth(survey.depth), survey.jpeg
    key = store.execute("INSERT INTO surveys VALUES (NULL, ?, ?, ?, ?, ?)", *row).lastrowid or 0
    store.execute("DELETE FROM surveys WHERE key <= ? AND run = ?", key - most, store.run_number)
    return key


def read_key_frame_viewpoints(store: Store) -> list[tuple[int, int, Viewpoint]]:
    """Keys, runs and viewpoints, newest first."""
    found = []
    for key, run, camera in store.execute("SELECT key, run, camera FROM surveys ORDER BY key DESC"):
        (height, width), intrinsics, distortion, fisheye, matrix = json.loads(camera)
        lens = CameraModel((height, width), np.array(intrinsics), np.array(distortion), fisheye)
        found.append((key, run, Viewpoint(lens, np.array(matrix))))
    return found


def read_key_frame_depth(store: Store, key: int) -> Array | None:
    row = store.execute("SELECT height, depth FROM surveys WHERE key = ?", key).fetchone()
    return row and np.frombuffer(zlib.decompress(row[1]), "<u2").reshape(row[0], -1) * np.float32(0.001)


def update_key_frame_depth(store: Store, key: int, depth: Array) -> None:
    store.execute("UPDATE surveys SET depth = ? WHERE key = ?", _encode_depth(depth), key)


def _encode_depth(depth_m: Array) -> bytes:
    return zlib.compress(np.rint(1000 * depth_m).astype("<u2").tobytes(), 1)


def read_key_frame_image(store: Store, key: int) -> Array | None:
    row = store.execute("SELECT jpeg FROM surveys WHERE key = ? AND jpeg NOT NULL", key).fetchone()
    return row and decode_image(np.frombuffer(row[0], np.uint8), f"survey {key}")


def delete_depth_key_frame(store: Store, key: int) -> None:
    store.execute("DELETE FROM surveys WHERE key = ?", key)


def add_change(store: Store, change: Change, jpeg: bytes | None) -> None:
    """`jpeg` shows the empty place."""
    store.execute(
        "INSERT INTO changes (run, change, candidate, jpeg) VALUES (?, ?, ?, ?)", store.run_number, *change[:2], jpeg
    )
    store.execute("DELETE FROM changes WHERE rowid <= (SELECT max(rowid) FROM changes) - ?", MOST_CHANGES)
    store.execute(
        "UPDATE locations SET gone = ? WHERE candidate = ? AND lasting", change.change is ChangeKind.GONE, change.id
    )


def update_change_positions(store: Store, change: Change) -> None:
    ends = json.dumps(change.origin), json.dumps(change.destination)
    store.execute(
        "UPDATE changes SET origin = ?1, destination = ?2 WHERE run = ?3 AND candidate = ?4 "
        "AND (origin IS NOT ?1 OR destination IS NOT ?2)",
        *(*ends, store.run_number, change.id),
    )


def retract_change(store: Store, candidate: int) -> None:
    if store.execute("DELETE FROM changes WHERE run = ? AND candidate = ?", store.run_number, candidate).rowcount:
        store.execute("UPDATE locations SET gone = 0 WHERE candidate = ?", candidate)


def read_changes(
    store: Store, all_runs: bool, only_run: int | None = None, only_candidate: int | None = None
) -> list[Change]:
    """Oldest first. A change's pictures are its object's best crop from before or after it, and its empty place."""
    heir = "coalesce((SELECT heir FROM heirs WHERE id = candidate), candidate)"
    query = f"SELECT change, {heir}, origin, destination, run, jpeg, first_frame FROM changes JOIN runs ON number = run"
    found = []
    for kind, candidate, origin, destination, run, jpeg, first in store.execute(
        f"{query} WHERE run >= ? ORDER BY changes.rowid", 0 if all_runs else store.run_number
    ).fetchall():
        wanted = only_run in (None, run) and only_candidate in (None, candidate)
        if wanted and store.has_candidate(candidate) and not store.read_candidate(candidate).hidden:
            views, start = store.read_views(candidate, all_runs=True), first - store.first_frame
            before = next((view for view in views if view.frame < start), None)
            after = next((view for view in views if view.frame >= start), None)
            empty = jpeg and _picture(jpeg)
            pictures = empty if kind == ChangeKind.APPEARED else before, empty if kind == ChangeKind.GONE else after
            found.append(
                Change(ChangeKind(kind), candidate, json.loads(origin), json.loads(destination), run, *pictures)
            )
    return found


def _picture(jpeg: bytes) -> View:
    view = View(
        0, 0, "", [], [], 0, DEFAULT_MASK, 0.0, CameraFrameLocation(), np.zeros(0), is_marked_checked(jpeg), jpeg
    )
    height, width = view.decode_unredacted_pixels().shape[:2]
    return replace(view, box=[0, 0, width, height], crop_box=[0, 0, width, height])
