"""The inventory's public face: what all cameras and days share, and what recognisers and people can do with it."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from kod_proposals.core.array_types import Array
from kod_proposals.errors import InputError
from kod_proposals.inventory import cleaning, corrections, duplicates, erasure, reembedding, undo
from kod_proposals.inventory.name_matching import match_name
from kod_proposals.inventory.records import (
    MAX_VIEW_COUNT,
    Answer,
    AnswerRecord,
    CandidateRecord,
    Change,
    Event,
    ForgetPreview,
    LocationResult,
    Query,
    RunRecord,
    Trajectory,
)
from kod_proposals.inventory.session import InventorySession
from kod_proposals.inventory.storage import map_tables, queries
from kod_proposals.inventory.storage.connection import BUSY_TIMEOUT_S, StoreBusyError
from kod_proposals.inventory.storage.store import Store
from kod_proposals.inventory.undo import CandidateSnapshot
from kod_proposals.networks.model import ModelInfo, SimilarityThresholds
from kod_proposals.observation import person_filter
from kod_proposals.observation.views import View
from kod_proposals.parameters import ConsolidatorParameters

LEASE = 60.0  # Seconds for which a query that was taken is offered to nobody else.
PAGE = 200  # Candidates that are read in one transaction, which holds up whoever writes.
MOST_MATCHES = 1000
MIN_CACHE_CAPACITY = 300  # With fewer slots, a room's known objects do not fit beside the tracks that would match them.


class Inventory:
    """The objects in a store file or, without a path, in a temporary one. Threads may share it.

    Any number of processes may have the file open, also while a run adds to it. A correction is one transaction. An id
    that has been merged stands for the candidate that it joined. Unless `allow_people` is set, no view leaves here
    without having been checked for people.
    """

    def __init__(
        self,
        path: Path | None = None,
        read_only: bool = False,
        allow_people: bool = False,
        busy_timeout_s: float = BUSY_TIMEOUT_S,
    ) -> None:
        self._allow_people, self.path = allow_people, path
        self._store = Store(path, read_only, busy_timeout_s)
        self._run: InventorySession | None = None

    def set_busy_timeout(self, timeout_s: float) -> None:
        """Set how long a call waits for another process's lock before it raises `StoreBusyError`."""
        self._store.busy_timeout_s = timeout_s

    def close(self) -> None:
        self.set_busy_timeout(math.inf)  # A timeout would discard the run's unsaved state.
        run, self._run = self._run, None
        with closing(self._store):
            if run and self._store.path and not run.has_failed:
                with run.open_step():
                    run.save()

    def ranking(
        self, all_runs: bool = False, hidden: bool = False, name: str = "", limit: int = -1, offset: int = 0
    ) -> list[CandidateRecord]:
        """The list, best first: or only the hidden ones, or only those whose names have the words of `name`."""
        with self._current(writing=False) as store:
            return store.read_ranking(self._list_score(), all_runs, hidden, name, limit, offset)

    def count_candidates(self, hidden: bool = False, name: str = "") -> int:
        """The length of the `ranking` of all runs."""
        with self._current(writing=False) as store:
            return store.count_candidates(self._list_score(), hidden, name)

    def find_duplicates(self, limit: int) -> list[tuple[CandidateRecord, CandidateRecord]]:
        """Pairs that may be one object, likeliest first."""
        with self._current(writing=False) as store:
            return duplicates.find_duplicates(store, limit)

    def catalogue(
        self, hidden: bool = False, name: str = "", limit: int = -1, offset: int = 0
    ) -> Iterator[tuple[CandidateRecord, View]]:
        """The `ranking` of all runs, each with its best view. One that is merged or forgotten meanwhile is left out."""
        ranking = self.ranking(True, hidden, name, limit, offset)
        for start in range(0, len(ranking), PAGE):
            with self._current(writing=False) as store:
                page = [
                    (each, view)
                    for each in ranking[start : start + PAGE]
                    for view in store.read_views(each.id, 1, True)
                ]
            yield from ((each, self._guarded(view)) for each, view in page)

    def listed(self, candidate: int) -> CandidateRecord:
        with self._current(writing=False) as store:
            return store.read_candidate(candidate)

    def views(self, candidate: int, limit: int = MAX_VIEW_COUNT, all_runs: bool = False) -> list[View]:
        """Best first. A limit of -1 gives all."""
        with self._current(writing=False) as store:
            return list(map(self._guarded, store.read_views(store.resolve_id(candidate), limit, all_runs)))

    def get_view(self, key: int) -> View:
        with self._current(writing=False) as store:
            if not (0 < key < 2**63 and (view := store.read_view(key))):
                raise InputError(f"there is no view {key}")
            return self._guarded(view)

    def fetch(self, candidate: int) -> tuple[CandidateRecord, View]:
        """A candidate with its best view of all runs."""
        with self._current(writing=False):
            if not (views := self.views(candidate, 1, all_runs=True)):
                raise InputError(f"there is no view of object {candidate}")
            return self.listed(candidate), views[0]

    def sightings(self, candidate: int) -> dict[str, Array]:
        """By camera: rows of `frame`, `stamp`, `box` and `score`."""
        with self._current(writing=False) as store:
            return store.read_track_history(store.resolve_id(candidate))

    def events(self) -> list[Event]:
        with self._current(writing=False) as store:
            return [replace(event, crop=event.crop and self._guarded(event.crop)) for event in store.read_events()]

    def runs(self) -> list[RunRecord]:
        with self._current(writing=False) as store:
            return store.read_runs()

    def where(self, wanted: int | str, limit: int = 20) -> list[LocationResult]:
        """By id, or by whole words of the name. Exact names come first, even if gone; then those with a valid goal."""
        with self._current(writing=False) as store:
            if isinstance(wanted, int):
                record = store.read_candidate(wanted)
                return [LocationResult(record, map_tables.read_goal(store, record))]
            query = wanted.strip()
            records = self.ranking(True, name=query, limit=MOST_MATCHES) if query else []
            matches = [LocationResult(record, map_tables.read_goal(store, record)) for record in records]
        if not matches:
            raise InputError(f"no object is called '{wanted}'")

        def get_sort_key(match: LocationResult) -> tuple[int, bool, bool]:
            name = match.listed.answer.name if match.listed.answer else None
            return -match_name(name, query), match.listed.gone, match.goal is None

        return sorted(matches, key=get_sort_key)[:limit]

    def changes(self, all_runs: bool = False, run: int | None = None, candidate: int | None = None) -> list[Change]:
        """Of this run, or of all where this is no run. Oldest first. `run` and `candidate` narrow it down."""
        with self._current(writing=False) as store:
            changes = map_tables.read_changes(store, all_runs, run, candidate and store.resolve_id(candidate))
        for view in (view for change in changes for view in (change.before, change.after) if view):
            self._guarded(view)
        return changes

    def paths(self, all_runs: bool = False) -> list[Trajectory]:
        with self._current(writing=False) as store:
            return map_tables.read_trajectories(store, all_runs)

    def open_queries(self) -> int:
        """How many candidates wait for an answer, whether or not someone has taken their queries."""
        with self._store.open_read_transaction():
            return queries.count_open_queries(self._store)

    def take_query(self, lease: float = LEASE, twins: bool = False) -> Query | None:
        """The best open query; None if none is due, or the budget is spent.

        Unless it is answered, it is offered again after `lease` seconds. So a client may fail at any moment.
        With `twins`, a twin of a named object gets that name instead, which costs none of the budget.
        """
        with self._current() if twins else self._store.open_write_transaction():
            if twins:
                duplicates.propagate_names_to_twins(self._store)
            while (row := queries.lease_next_query(self._store, lease)) and (view := self._store.read_view(row[2])):
                if self._allow_people or view.is_redacted or not person_filter.redact_view(view):
                    return Query(row[0], row[1], view)
                queries.record_answer(self._store, row[0], None, view.key)  # It is a person.
        return None

    def put_off(self, candidate: int, seconds: float = 0.0) -> None:
        """Hands a query back, to be offered again after this long."""
        with self._store.open_write_transaction():
            queries.release_query(self._store, self._store.resolve_id(candidate), seconds)

    def answer(self, candidate: int, answer: Answer | None, view: int | None = None) -> int:
        """Ends the candidate's queries. Returns the id that it now goes by.

        Without `view`, the answer is a person's. A recogniser gives the key of the view that it judged, and never
        overrides a person: a contradicting answer becomes the candidate's `suggestion`. Its answer is None if it could
        not tell: a better view then opens another query.
        """
        with self._current() as store:
            queries.record_answer(store, candidate := store.resolve_id(candidate), answer, view)
            return candidate

    def answers(self, candidate: int) -> list[AnswerRecord]:
        with self._current(writing=False) as store:
            return queries.read_answers(store, store.resolve_id(candidate))

    def reopen(self, candidate: int) -> None:
        """Takes its name away, and opens a query."""
        with self._current() as store:
            queries.reopen_query(store, store.resolve_id(candidate))

    def merge(self, candidates: Sequence[int], into: int) -> int:
        """Returns the id that all now go by. Refuses different names."""
        with self._current() as store:
            into = store.resolve_id(into)
            for candidate in dict.fromkeys(map(store.resolve_id, candidates)):
                corrections.merge_candidates(store, candidate, into)
            return into

    def split(self, candidate: int, views: Sequence[int] = ()) -> int:
        """Undoes the merge of this id or, given the keys of some views, makes a new candidate of them.

        Returns its id. No vote will join the two again.
        """
        with self._current() as store:
            return corrections.split_candidate(store, candidate, views)

    def keep_apart(self, first: int, second: int) -> None:
        """No vote will join them, and they are no longer among the `duplicates`."""
        with self._current() as store:
            duplicates.forbid_merge(store, store.resolve_id(first), store.resolve_id(second))

    @contextmanager
    def open_transaction(self) -> Iterator[None]:
        """The calls within are one transaction: after an error, none of them has happened."""
        with self._current():
            yield

    def take_snapshots(self, candidates: Sequence[int]) -> list[CandidateSnapshot]:
        """How they stand now, for `restore_snapshots`."""
        with self._current(writing=False) as store:
            return [undo.take_snapshot(store, each) for each in dict.fromkeys(map(store.resolve_id, candidates))]

    def restore_snapshots(self, before: Sequence[CandidateSnapshot], split_off: int | None = None) -> None:
        """Undoes what was done to them since: naming, hiding, merging, keeping apart, or splitting this id off."""
        with self._current() as store:
            undo.restore_snapshots(store, before, split_off)

    def hide(self, candidates: Sequence[int], hidden: bool = True) -> None:
        """Hidden ones are still recognised, so they stay away."""
        with self._current() as store:
            for candidate in candidates:
                corrections.set_hidden(store, store.resolve_id(candidate), hidden)

    def preview_forget(self, candidate_ids: Sequence[int]) -> ForgetPreview:
        """Return the images that `forget` would alter, and change nothing."""
        with self._current(writing=False) as store:
            return erasure.ForgetPlan(store, candidate_ids).get_preview()

    def forget(self, candidates: Sequence[int]) -> None:
        """Erase these candidates alone, and redact them in the images of the others."""
        with self._current() as store:
            erasure.ForgetPlan(store, candidates).apply()

    def reset_map(self) -> None:
        """Delete all locations, surveys and paths, so that the next run's map becomes the store's. Not during a run."""
        if self._run:
            raise InputError("reset_map cannot be called during a run")
        with closing(Store(self.path)) as exclusive_store:
            exclusive_store.acquire_run_lock()
            with self._current() as store:
                map_tables.reset_map(store)

    def clean(self) -> int:
        """As `redact_people`, but return the number of ids."""
        return len(self.redact_people())

    def redact_people(self) -> list[int]:
        """Redact people in the images that were stored unchecked, in one transaction for each image.

        No candidate is deleted. Return the ids of those that may be people: all their views are mostly redacted.
        """
        with self._current() as store:  # Saves the views of this process's run.
            cleaning.erase_unchecked_thumbnails(store)
            erasure.remove_staging_directories(store)
        return cleaning.redact_unchecked_images(self._store)

    @contextmanager
    def open_export_snapshot(self, staging: Path) -> Iterator["Inventory"]:
        """The inventory as it stands, unchanged until the end. If the process dies, `forget` removes `staging`."""
        folder, writable = os.fsencode(staging.absolute()), os.access(self._store.path or "", os.W_OK)
        if writable:
            with self._current() as store:
                store.execute("INSERT INTO staging VALUES (?)", folder)
        if self._run:
            with self._current(writing=False):
                yield self
        else:
            with closing(Inventory(allow_people=self._allow_people)) as copy:
                self._store.copy_to(copy._store)
                yield copy
        if writable:
            with self._store.open_write_transaction():
                self._store.execute("DELETE FROM staging WHERE folder = ?", folder)

    def begin_run(
        self,
        parameters: ConsolidatorParameters,
        model: ModelInfo | None,
        embed: reembedding.EmbedFunction | None,
        source: str = "",
    ) -> InventorySession:
        """For the consolidator. Without a model, the store's own is taken on trust."""
        self._store.acquire_run_lock()
        with self._current() as store:
            self._check_fit(parameters)
            if store.path is None and self._run:
                store.clear()
            if model:
                reembedding.migrate_to_model(store, model, embed)
                duplicates.save_thresholds(store, model.thresholds)
            store.begin_run(source, max(parameters.max_candidates, ConsolidatorParameters.max_candidates))
            # Without places, a later run could not know these objects again.
            places = parameters.places or (ConsolidatorParameters.places if store.path else 0)
            self._run = InventorySession(
                store, parameters, model.thresholds if model else SimilarityThresholds(), places
            )
            self._run.save()
        return self._run

    def mark_report_pending(self, folder: Path) -> None:
        """Notes that this run's events are to be written to the folder.

        `events` then also has those of earlier runs that were killed, or that were interrupted and wrote this folder.
        """
        taken_over = "number = ?2 OR report = 'owed' OR (report = 'partial' AND folder = ?1)"
        with self._current() as store:
            name = os.fsencode(folder.resolve())
            store.execute(f"UPDATE runs SET report = 'owed', folder = ?1 WHERE {taken_over}", name, store.run_number)

    def mark_report_written(self, is_complete: bool) -> None:
        with self._current() as store:
            store.execute("UPDATE runs SET report = ? WHERE report = 'owed'", "whole" if is_complete else "partial")

    def _list_score(self) -> float:
        return self._run.parameters.list_score if self._run else self._store.read_setting("list_score")

    def _guarded(self, view: View) -> View:
        view.redactor = None if self._allow_people else person_filter.redact_view
        return view

    def _check_fit(self, parameters: ConsolidatorParameters) -> None:
        store = self._store
        count = "SELECT count(*), (SELECT count(*) FROM places) FROM candidates WHERE announced"
        objects, places = store.execute(count).fetchone() if store.path else (0, 0)
        if objects and not places:
            raise InputError(f"{store.path} was made without place memory, so a run cannot know its objects again")
        if objects and parameters.max_candidates < MIN_CACHE_CAPACITY:
            raise InputError(
                f"to know the objects in {store.path} again, max_candidates must be at least {MIN_CACHE_CAPACITY}"
            )

    @contextmanager
    def _current(self, writing: bool = True) -> Iterator[Store]:
        """The store with all that this process's run knows. The run then follows what was done to it."""
        with self._store.lock:
            run = None if self._store.is_in_transaction() else self._run
            if run and run.has_unsaved_changes:
                with run.open_step():
                    run.save()
            with self._store.open_write_transaction() if writing else self._store.open_read_transaction():
                yield self._store
            if writing and run and run is self._run:
                # The caller's transaction is committed. If the store is busy now, the run's next step catches up.
                with suppress(StoreBusyError), run.open_step():
                    run.apply_revisions()
