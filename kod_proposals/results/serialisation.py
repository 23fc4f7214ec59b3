"""Converts candidates, views, answers and changes to JSON objects, and the preview of `forget` to text."""

from typing import Any, TypeAlias

from kod_proposals.inventory.records import AnswerRecord, CandidateRecord, Change, ForgetPreview
from kod_proposals.observation.views import View

JsonObject: TypeAlias = dict[str, Any]


def serialise_candidate(candidate: CandidateRecord) -> JsonObject:
    """Return the fields of `candidate` that are the same whenever a run is repeated."""
    name, confidence = candidate.answer or (None, None)
    return {
        "id": candidate.id,
        "score": round(candidate.score, 4),
        "name": name,
        "confidence": confidence,
        "location": candidate.location._asdict() if candidate.location else None,
    }


def serialise_stored_candidate(candidate: CandidateRecord) -> JsonObject:
    """Return the fields of `serialise_candidate`, and those that depend on the store's history."""
    return serialise_candidate(candidate) | {
        "hidden": candidate.hidden,
        "gone": candidate.gone,
        "first_seen": candidate.first_seen,
        "last_seen": candidate.last_seen,
        "suggestion": candidate.suggestion._asdict() if candidate.suggestion else None,
    }


def serialise_view(view: View) -> JsonObject:
    """Return the metadata of `view`, with its stamp in seconds and its boxes in pixels of the frame."""
    return {
        "frame": view.frame,
        "stamp": view.stamp / 1e9,
        "box": view.box,
        "crop_box": view.crop_box,
        **view.camera_location._asdict(),
        "camera": view.camera,
        "view": view.key,
    }


def serialise_answer(record: AnswerRecord) -> JsonObject:
    """Return a stored answer. Its name and confidence are null if the object was not identified."""
    name, confidence = record.answer or (None, None)
    return {"name": name, "confidence": confidence, "view": record.view, "time": record.time}


def serialise_change(change: Change, candidate: CandidateRecord) -> JsonObject:
    """Return `change` with the name of its `candidate`, and without its images."""
    return {
        "change": change.change,
        "id": change.id,
        "from": change.origin,
        "to": change.destination,
        "run": change.run,
        "name": candidate.answer.name if candidate.answer else None,
    }


def serialise_forget_preview(preview: ForgetPreview) -> list[str]:
    """Return one line for the forgotten objects, one for each redacted image, and one for the erased scene images."""
    lines = [f"Erases object {', '.join(map(str, preview.candidate_ids))} with its crops, names and events."]
    for view in preview.redacted_views:
        extent = f"{view.redacted_fraction:.0%} of that object"
        lines.append(f"Redacts view {view.view_key} of object {view.candidate_id}, covering {extent}.")
    for change in preview.redacted_changes:
        lines.append(f"Redacts the image of the change of object {change.candidate_id} in run {change.run}.")
    counts = f"{preview.erased_survey_count} survey images and {preview.erased_thumbnail_count} place thumbnails"
    lines.append(f"Erases {counts}, which later runs make again.")
    return lines
