"""Metrics of a run on a labelled sequence. docs/evaluation.md defines them."""

from collections import Counter

import numpy as np

from kod_proposals.core.array_types import FloatArray
from kod_proposals.core.boxes import iou, to_boxes
from kod_proposals.datasets.image_labels import ImageLabels
from kod_proposals.errors import InputError
from kod_proposals.evaluation.proposal_metrics import MATCH_IOU_THRESHOLD, ProposalCurves, compute_proposal_curves
from kod_proposals.results.run_reader import RunResults
from kod_proposals.results.serialisation import JsonObject

# In multiples of the number of labelled objects.
RANK_CUTOFF_FACTORS = (1, 2, 3, 5, 10)
IDENTITY_CUTOFF_FACTOR = 3
VIEW_IOU_THRESHOLD = 0.9  # From this IoU with the track's box in the same frame, a view belongs to that track.


class SequenceEvaluation:
    """Matches the candidates of `run` to the labelled objects, which are identified by their names.

    Attributes:
        label_counts: The number of key frames on which each object is labelled.
        matches: By candidate id and key frame, the object that the candidate's box matches, or None. Key frames on
            which the candidate has no box are absent.
        match_counts: For each candidate in rank order, the counts of the values in its `matches`.
        matched_objects: For each candidate in rank order, the object that it matches most often, or None.
    """

    def __init__(self, run: RunResults, key_frame_labels: dict[int, ImageLabels]) -> None:
        self.run = run
        self.key_frame_labels = key_frame_labels
        self.label_counts = Counter(name for labels in key_frame_labels.values() for name in labels.names)
        if not self.label_counts:
            raise InputError("the labels hold no object")
        self._merged_into_ids = {event["id"]: event["into"] for event in run.events if event["event"] == "merged"}
        self._max_key_frame_gap = np.diff(list(key_frame_labels)).max(initial=0)
        self.matches = {
            candidate["id"]: self._match_track(run.tracks.get(candidate["id"], {})) for candidate in run.candidates
        }
        self.match_counts = [Counter(track_matches.values()) for track_matches in self.matches.values()]
        self.matched_objects = [
            max(filter(None, counts), key=counts.__getitem__, default=None) for counts in self.match_counts
        ]

    def resolve_id(self, candidate_id: int) -> int:
        """Return the candidate's canonical id after all merges of the run."""
        while candidate_id in self._merged_into_ids:
            candidate_id = self._merged_into_ids[candidate_id]
        return candidate_id

    def get_announced_ids(self) -> set[int]:
        """Return the ids of the `new` events, without resolving later merges."""
        return {event["id"] for event in self.run.events if event["event"] == "new"}

    def group_ids_by_object(self) -> dict[str, list[int]]:
        """Return the candidate ids of each matched object, best first."""
        ids_by_object: dict[str, list[int]] = {}
        for object_name, candidate in zip(self.matched_objects, self.run.candidates, strict=True):
            if object_name:
                ids_by_object.setdefault(object_name, []).append(candidate["id"])
        return ids_by_object

    def find_crop_object(self, candidate_id: int, frame: int, box: list[float]) -> str | None:
        """Return the object that the candidate matches on the key frame nearest to its view at `frame` and `box`."""
        track_box = self.run.tracks.get(candidate_id, {}).get(frame)
        if track_box is None or iou(box, track_box)[0, 0] < VIEW_IOU_THRESHOLD:
            return None
        track_matches = self.matches[candidate_id]
        nearest_key_frame = min(track_matches, key=lambda key_frame: abs(key_frame - frame), default=None)
        if nearest_key_frame is None or abs(nearest_key_frame - frame) > self._max_key_frame_gap:
            return None
        return track_matches[nearest_key_frame]

    def compute_recall_by_rank(self, object_names: list[str | None]) -> FloatArray:
        """Return (N + 1,): entry n is the fraction of all objects that occur among the first n `object_names`."""
        first_ranks: dict[str, int] = {}
        for rank, object_name in enumerate(object_names, 1):
            if object_name:
                first_ranks.setdefault(object_name, rank)
        new_object_counts = np.bincount(list(first_ranks.values()), minlength=len(object_names) + 1)
        return new_object_counts.cumsum() / len(self.label_counts)

    def compute_recall_by_key_frame(self) -> FloatArray:
        """Return for each key frame the fraction of all objects that any candidate has matched up to it."""
        matched_names: set[str | None] = set()
        recalls = []
        for frame in self.key_frame_labels:
            matched_names.update(track_matches.get(frame) for track_matches in self.matches.values())
            matched_names.discard(None)
            recalls.append(len(matched_names) / len(self.label_counts))
        return np.array(recalls)

    def compute_frame_curves(self) -> ProposalCurves:
        """Evaluate the candidates' boxes on each key frame as proposals, in rank order."""
        tracks = [self.run.tracks.get(candidate["id"], {}) for candidate in self.run.candidates]
        ground_truth = {}
        ranked_boxes = {}
        for frame, labels in self.key_frame_labels.items():
            ground_truth[str(frame)] = labels.boxes
            ranked_boxes[str(frame)] = to_boxes([track[frame] for track in tracks if frame in track])
        return compute_proposal_curves(ground_truth, ranked_boxes)

    def compute_metrics(self) -> dict[str, float]:
        """Return the metrics by their names in docs/evaluation.md. Undefined ones are omitted."""
        object_count = len(self.label_counts)
        crop_objects = [
            self.find_crop_object(candidate["id"], candidate["frame"], candidate["box"])
            for candidate in self.run.candidates
        ]
        query_events = [event for event in self.run.events if "crop" in event]
        query_objects = [
            self.find_crop_object(self.resolve_id(event["id"]), event["view_frame"], event["box"])
            for event in query_events
        ]
        metrics: dict[str, float] = {
            "objects": object_count,
            "candidates": len(self.matched_objects),
            "found": self.compute_recall_by_rank(self.matched_objects)[-1],
        }
        metrics |= self._compute_recall_at_cutoffs("found", self.matched_objects)
        metrics |= self._compute_recall_at_cutoffs("crop_found", crop_objects)
        metrics |= self._compute_recall_at_cutoffs("query_found", query_objects)
        metrics |= self._compute_identity_metrics(IDENTITY_CUTOFF_FACTOR * object_count)
        metrics["queries"] = len(query_events) / object_count
        if query_delays_s := self._compute_query_delays(query_events):
            metrics["query_delay"] = float(np.median(query_delays_s))
        metrics["asked"] = self._count_announced_objects() / object_count
        metrics["frame_recall"] = self._count_matched_labels() / self.label_counts.total()
        return metrics

    def _match_track(self, track: dict[int, list[float]]) -> dict[int, str | None]:
        track_matches = {}
        for frame, labels in self.key_frame_labels.items():
            if frame in track:
                ious = iou(track[frame], labels.boxes)[0]
                is_match = ious.max(initial=0) >= MATCH_IOU_THRESHOLD
                track_matches[frame] = labels.names[ious.argmax()] if is_match else None
        return track_matches

    def _compute_recall_at_cutoffs(self, metric_name: str, object_names: list[str | None]) -> dict[str, float]:
        recalls = self.compute_recall_by_rank(object_names)
        return {
            f"{metric_name}@{factor}x": recalls[min(factor * len(self.label_counts), len(object_names))]
            for factor in RANK_CUTOFF_FACTORS
        }

    def _compute_identity_metrics(self, rank_cutoff: int) -> dict[str, float]:
        """Measure how consistently each of the best `rank_cutoff` candidates follows one object."""
        matched_candidate_count = 0
        box_count = 0
        background_box_count = 0
        correct_box_count = 0
        max_match_counts: Counter[str] = Counter()  # By object, over its candidates.
        for object_name, counts in zip(self.matched_objects[:rank_cutoff], self.match_counts, strict=False):
            if object_name:
                matched_candidate_count += 1
                box_count += counts.total()
                background_box_count += counts[None]
                correct_box_count += counts[object_name]
                max_match_counts[object_name] = max(max_match_counts[object_name], counts[object_name])
        if not matched_candidate_count:
            return {}
        return {
            "copies": matched_candidate_count / len(max_match_counts),
            "purity": correct_box_count / (box_count - background_box_count),
            "on_target": correct_box_count / box_count,
            "unjudged": float(np.mean([not counts for counts in self.match_counts[:rank_cutoff]])),
            "followed": max_match_counts.total() / sum(self.label_counts[name] for name in max_match_counts),
        }

    def _compute_query_delays(self, query_events: list[JsonObject]) -> list[float]:
        """Return the seconds from the first box to the `new` event, for the candidates that were not merged away."""
        delays_s = []
        for event in query_events:
            track = self.run.tracks.get(event["id"])
            if event["event"] == "new" and self.resolve_id(event["id"]) == event["id"] and track:
                delays_s.append(event["stamp"] - self.run.frame_times_s[min(track)])
        return delays_s

    def _count_announced_objects(self) -> int:
        announced_ids = {self.resolve_id(candidate_id) for candidate_id in self.get_announced_ids()}
        return sum(not announced_ids.isdisjoint(ids) for ids in self.group_ids_by_object().values())

    def _count_matched_labels(self) -> int:
        """Return the number of labelled boxes that any candidate matches."""
        matched_labels: set[tuple[int, str]] = set()
        for track_matches in self.matches.values():
            matched_labels.update((frame, name) for frame, name in track_matches.items() if name)
        return len(matched_labels)
