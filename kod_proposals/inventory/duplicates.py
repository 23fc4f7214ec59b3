"""Candidates that look alike: twins, which may share a name, and duplicates, which a person may merge."""

import math
from functools import cache

import numpy as np

from kod_proposals.core.array_types import Array
from kod_proposals.core.boxes import iou
from kod_proposals.errors import InputError
from kod_proposals.inventory.candidate_table import CANDIDATE_STATISTICS_DTYPE, l2_normalise
from kod_proposals.inventory.records import NOT_AN_OBJECT, Answer, CandidateRecord
from kod_proposals.inventory.storage import queries
from kod_proposals.inventory.storage.store import Store
from kod_proposals.networks.model import ModelInfo, SimilarityThresholds

PASSED_ON = 0.9  # The share of a name's confidence that a twin gets. So a name does not travel far from twin to twin.
LEAST_CONFIDENCE = 0.45
SAME_PLACE = 0.3  # Boxes of one frame that overlap less are on different things.
MOST_COMPARED, BLOCK = 5000, 500  # Candidates: in all, and at once.
NEIGHBOURS = 3
MOST_TRIED = 30  # Pairs, for each one that is asked for.
MOST_FRAMES = 30


def save_thresholds(store: Store, calibration: SimilarityThresholds) -> None:
    """Store the model's similarity thresholds, for processes that open the store without the model."""
    store.write_setting("twins", calibration.twins)
    store.write_setting("same_object", calibration.same_object)


def propagate_names_to_twins(store: Store) -> None:
    """Answers the best queries for as long as they are about twins of named objects.

    One that has had an answer is being asked about again on purpose. Colours alone do not make a twin.
    """
    if store.read_setting("model") == ModelInfo.name:
        return
    while (due := queries.find_next_due_query(store)) and not queries.read_answers(store, due[0]):
        if not (answer := _name_of_twins(store, due[0])):
            return
        queries.record_answer(store, due[0], answer, due[2])


def _name_of_twins(store: Store, candidate: int) -> Answer | None:
    """None unless all its named twins agree."""
    named = "SELECT sums, name, confidence FROM candidates WHERE name NOT NULL AND sums NOT NULL AND NOT hidden"
    rows = store.execute(f"{named} ORDER BY last_frame DESC LIMIT ?", MOST_COMPARED).fetchall()
    similarity = _appearances([row[0] for row in rows]) @ store.read_appearance(candidate)
    min_similarity = store.read_setting("twins", SimilarityThresholds.twins)
    twins = [Answer(*rows[index][1:]) for index in np.flatnonzero(similarity >= min_similarity)]
    if len({twin.name.casefold() for twin in twins}) != 1:
        return None
    name, confidence = max(twins, key=lambda twin: twin.confidence)
    confidence = round(PASSED_ON * confidence, 3)
    return Answer(name, confidence) if confidence >= LEAST_CONFIDENCE and name != NOT_AN_OBJECT else None


def _appearances(sums: list[bytes]) -> Array:
    return l2_normalise(np.frombuffer(b"".join(sums), CANDIDATE_STATISTICS_DTYPE)["appearance_sums"].astype(np.float32))


def find_duplicates(store: Store, limit: int) -> list[tuple[CandidateRecord, CandidateRecord]]:
    """The pairs among the latest announced candidates that look most alike, where nothing shows that they are two."""
    listed = "announced AND NOT hidden AND EXISTS (SELECT 1 FROM views WHERE candidate = id)"
    query = f"SELECT id, sums FROM candidates WHERE {listed} AND sums NOT NULL ORDER BY last_frame DESC, score DESC"
    rows = store.execute(f"{query} LIMIT ?", MOST_COMPARED).fetchall()
    pairs, used, sightings = [], set[int](), cache(store.read_track_history)
    min_similarity = store.read_setting("same_object", SimilarityThresholds.same_object)
    for row, column in _nearest_pairs(_appearances([sums for _, sums in rows]), min_similarity)[: MOST_TRIED * limit]:
        first, second = store.read_candidate(rows[row][0]), store.read_candidate(rows[column][0])
        # Each is in one pair at most, so that a merge leaves the other pairs as they are.
        if (
            used & {first.id, second.id}
            or second.id in store.read_forbidden_merges(first.id)
            or _told_apart(first, second)
        ):
            continue
        if not _seen_side_by_side(sightings(first.id), sightings(second.id)):
            pairs.append((first, second))
            used |= {first.id, second.id}
        if len(pairs) == limit:
            break
    return pairs


def forbid_merge(store: Store, first: int, second: int) -> None:
    if first == second:
        raise InputError(f"both are object {first}")
    store.execute("INSERT INTO apart VALUES (?1, ?2), (?2, ?1)", first, second)
    store.add_revision("apart", first, second)


def _nearest_pairs(appearances: Array, min_similarity: float) -> list[tuple[int, int]]:
    """Each row with its few nearest earlier ones. Most alike first."""
    found: list[tuple[float, int, int]] = []
    for start in range(0, len(appearances), BLOCK):
        block = np.tril(appearances[start : start + BLOCK] @ appearances[: start + BLOCK].T, start - 1)
        rows = np.arange(len(block))
        for _ in range(NEIGHBOURS):
            nearest = block.argmax(1)
            found += zip(block[rows, nearest].tolist(), nearest.tolist(), (start + rows).tolist(), strict=True)
            block[rows, nearest] = 0
    found.sort(reverse=True)
    return [(first, second) for similarity, first, second in found if similarity >= min_similarity]


def _told_apart(first: CandidateRecord, second: CandidateRecord) -> bool:
    """By sure names, or by their locations while both are still there. A recogniser may give one thing two names."""
    if len({each.name.casefold() for each in (first.answer, second.answer) if each and each.confidence == 1}) == 2:
        return True
    here, there = first.location, second.location
    if not (here and there and here.frame_id == there.frame_id) or first.gone or second.gone:
        return False
    return math.dist(here.position, there.position) > max(*here.size, *there.size) + here.error + there.error


def _seen_side_by_side(first: dict[str, Array], second: dict[str, Array]) -> bool:
    for camera in first.keys() & second.keys():
        _, rows, columns = np.intersect1d(first[camera]["frame"], second[camera]["frame"], return_indices=True)
        step = len(rows) // MOST_FRAMES + 1
        overlaps = iou(first[camera]["box"][rows[::step]], second[camera]["box"][columns[::step]]).diagonal()
        if len(overlaps) and np.median(overlaps) < SAME_PLACE:
            return True
    return False
