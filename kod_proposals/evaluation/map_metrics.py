"""Metrics of locations, of a revisit, and of change detection. docs/evaluation.md defines them."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kod_proposals.errors import InputError
from kod_proposals.evaluation.sequence_metrics import SequenceEvaluation

MAX_CHANGE_DISTANCE_M = 0.2  # Between the positions of a reported change and the true one.


class _ObjectChange(NamedTuple):
    change_type: str  # "appeared", "moved" or "gone".
    origin: list[float] | None
    destination: list[float] | None


def compute_location_metrics(evaluation: SequenceEvaluation, positions_path: Path) -> dict[str, float]:
    """Compare the location of each object's best candidate with its [x, y, z, tolerance] in `positions_path`."""
    locations = {candidate["id"]: candidate.get("location") for candidate in evaluation.run.candidates}
    with _open_json(positions_path, "JSON with x, y, z and a tolerance for each object") as ground_truth:
        object_count = 0
        rows = []
        for object_name, candidate_ids in evaluation.group_ids_by_object().items():
            if object_name not in ground_truth:
                continue
            object_count += 1
            true_values = ground_truth[object_name]
            if location := locations[candidate_ids[0]]:
                residual_m = np.linalg.norm(np.subtract(location["position"], true_values[:3]))
                rows.append((residual_m, true_values[3], location["error"]))
        if not rows:
            return {}
        residuals_m, tolerances_m, reported_errors_m = np.array(rows, float).T
    return {
        "located": np.count_nonzero(residuals_m <= tolerances_m) / object_count,
        "errors_cover": np.mean(residuals_m <= reported_errors_m),
    }


def compute_revisit_metrics(
    earlier: SequenceEvaluation, later: SequenceEvaluation, object_names: list[dict[str, str]]
) -> dict[str, float]:
    """Measure how well the `later` run re-identifies the objects that the `earlier` run announced.

    `object_names` holds the result of `read_object_names` for each run. Objects with equal names are identical.
    """
    earlier_names, later_names = object_names
    earlier_ids = _group_ids_by_name(earlier, earlier_names)
    later_ids = _group_ids_by_name(later, later_names)
    earlier_announced_ids = earlier.get_announced_ids()
    later_announced_ids = {later.resolve_id(candidate_id) for candidate_id in later.get_announced_ids()}
    known_names = [
        name for name, ids in earlier_ids.items() if name in later_ids and not earlier_announced_ids.isdisjoint(ids)
    ]
    if not known_names:
        raise InputError("no object that the earlier run announced was found again")
    has_same_id = [later_ids[name][0] in map(later.resolve_id, earlier_ids[name]) for name in known_names]
    is_announced_again = [not later_announced_ids.isdisjoint(later_ids[name]) for name in known_names]
    return {
        "known": len(known_names),
        "kept_id": float(np.mean(has_same_id)),
        "asked_again": float(np.mean(is_announced_again)),
    }


def compute_change_metrics(changes_path: Path, ground_truth_path: Path) -> dict[str, float]:
    """Compare a run's changes.json with the true positions, `before` and `after`, in `ground_truth_path`."""
    with _open_json(changes_path, "as `kod run` wrote it") as content:
        reported_changes = [_ObjectChange(entry["change"], entry["from"], entry["to"]) for entry in content["changes"]]
    with _open_json(ground_truth_path, "a JSON list of objects, each with `before` and `after`") as content:
        true_changes = [
            _classify_change(entry["before"], entry["after"]) for entry in content if entry["before"] != entry["after"]
        ]
        detected_count = 0
        for true_change in true_changes:
            if any(_is_same_change(reported_change, true_change) for reported_change in reported_changes):
                detected_count += 1
    return {
        "changes": len(true_changes),
        "changes_found": detected_count / max(len(true_changes), 1),
        "false_changes": len(reported_changes) - detected_count,
    }


@contextmanager
def _open_json(path: Path, expected_content: str) -> Iterator[Any]:
    """Yield the parsed file. Errors that a wrong structure causes inside the block become an `InputError`."""
    try:
        yield json.loads(path.read_bytes())
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is not {expected_content}: {error!r}") from error


def _group_ids_by_name(evaluation: SequenceEvaluation, object_names: dict[str, str]) -> dict[str, list[int]]:
    return {object_names.get(label, label): ids for label, ids in evaluation.group_ids_by_object().items()}


def _classify_change(origin: list[float] | None, destination: list[float] | None) -> _ObjectChange:
    if destination is None:
        return _ObjectChange("gone", origin, destination)
    if origin is None:
        return _ObjectChange("appeared", origin, destination)
    return _ObjectChange("moved", origin, destination)


def _is_same_change(reported: _ObjectChange, expected: _ObjectChange) -> bool:
    return (
        reported.change_type == expected.change_type
        and _is_same_position(reported.origin, expected.origin)
        and _is_same_position(reported.destination, expected.destination)
    )


def _is_same_position(reported: list[float] | None, expected: list[float] | None) -> bool:
    """Return whether `reported` is near `expected`. If no position is expected, any value matches."""
    if not expected:
        return True
    return reported is not None and bool(np.linalg.norm(np.subtract(reported, expected)) <= MAX_CHANGE_DISTANCE_M)
