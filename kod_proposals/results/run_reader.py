"""Reads the output directory of `kod run`."""

import csv
import json
from dataclasses import dataclass
from pathlib import Path

from kod_proposals.errors import InputError
from kod_proposals.results.run_writer import RESULTS_FORMAT_VERSION
from kod_proposals.results.serialisation import JsonObject


@dataclass
class RunResults:
    """The content of a run's output directory."""

    candidates: list[JsonObject]  # The entries of candidates.json, best first.
    tracks: dict[int, dict[int, list[float]]]  # Boxes in pixels, by candidate id and frame number.
    events: list[JsonObject]
    frame_times_s: dict[int, float]  # By frame number.
    source: str | None = None  # The run's input, if `kod run` wrote the directory.
    topic: str | None = None


def read_run_results(directory: Path) -> RunResults:
    """Read the candidates, tracks and events in `directory`. Raises `InputError` if a file is malformed."""
    try:
        content = json.loads((directory / "candidates.json").read_bytes())
        results = RunResults(content["candidates"], {}, [], {}, content.get("input"), content.get("topic"))
        format_version = content.get("format", RESULTS_FORMAT_VERSION)
        if format_version != RESULTS_FORMAT_VERSION:
            raise ValueError(f"it has format {format_version}, and this version reads format {RESULTS_FORMAT_VERSION}")
        results.events = [json.loads(line) for line in (directory / "events.jsonl").read_bytes().splitlines()]
        with (directory / "tracks.csv").open(encoding="utf-8-sig", newline="") as file:
            for row in csv.DictReader(file):
                frame = int(row["frame"])
                results.tracks.setdefault(int(row["id"]), {})[frame] = [float(row[column]) for column in "xywh"]
                results.frame_times_s[frame] = float(row["stamp"])
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{directory} is not as `kod run` wrote it: {error!r}") from error
    return results
