"""The corrections that the page offers. Each is one transaction, and all but `forget` can be undone."""

import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from kod_proposals.errors import InputError
from kod_proposals.inventory.inventory import CandidateSnapshot, Inventory
from kod_proposals.inventory.records import Answer

MAX_UNDO_DEPTH = 100


class EditRequest(NamedTuple):
    """The arguments of an action. `name` applies to `rename` and `merge`, and `view_keys` to `split`."""

    candidate_ids: list[int]
    name: str = ""
    view_keys: tuple[int, ...] = ()


class _EditResult(NamedTuple):
    description: str
    created_id: int | None = None  # The candidate that a split created.


class _UndoEntry(NamedTuple):
    result: _EditResult
    snapshots: list[CandidateSnapshot]  # The state before the action.


class InventoryEditor:
    """Applies actions to an inventory, and maintains their undo stack. It is thread-safe."""

    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self._lock = threading.Lock()
        self._undo_stack: deque[_UndoEntry] = deque(maxlen=MAX_UNDO_DEPTH)
        self._undoable_actions: dict[str, Callable[[EditRequest], _EditResult]] = {
            "rename": self._rename_candidates,
            "merge": self._merge_candidates,
            "split": self._split_candidate,
            "apart": self._keep_candidates_apart,
            "hide": partial(self._set_hidden, hidden=True),
            "show": partial(self._set_hidden, hidden=False),
        }

    @property
    def undo_description(self) -> str:
        """The description of the action that `undo` would revert, or an empty string."""
        with self._lock:
            return self._undo_stack[-1].result.description if self._undo_stack else ""

    def apply_action(self, action: str, request: EditRequest) -> str:
        """Apply `action`, and return a description for the user. An `InputError` leaves the inventory unchanged."""
        with self._lock:
            if action == "undo":
                return self._undo_last_action()
            if not request.candidate_ids:
                raise InputError("select an object first")
            if action == "forget":
                return self._forget_candidates(request.candidate_ids)
            if action not in self._undoable_actions:
                raise InputError(f"there is no action '{action}'")
            with self._inventory.open_transaction():
                snapshots = self._inventory.take_snapshots(request.candidate_ids)
                canonical_request = request._replace(candidate_ids=[snapshot.id for snapshot in snapshots])
                result = self._undoable_actions[action](canonical_request)
            self._undo_stack.append(_UndoEntry(result, snapshots))
            return result.description

    def _rename_candidates(self, request: EditRequest) -> _EditResult:
        """Set the candidates' name. An empty name clears it, and reopens their queries."""
        subject = _describe_candidates(request.candidate_ids)
        if not request.name:
            for candidate_id in request.candidate_ids:
                self._inventory.reopen(candidate_id)
            return _EditResult(f"Took the name from {subject}")
        for candidate_id in request.candidate_ids:
            was_hidden = self._inventory.listed(candidate_id).hidden
            self._inventory.answer(candidate_id, Answer(request.name, 1.0))
            if was_hidden:  # `answer` can unhide it.
                self._inventory.hide([candidate_id])
        return _EditResult(f"Named {subject} “{request.name}”")

    def _merge_candidates(self, request: EditRequest) -> _EditResult:
        if len(request.candidate_ids) < 2:
            raise InputError("select two or more objects to merge")
        if request.name:
            self._rename_candidates(request)
        target_id, *source_ids = request.candidate_ids
        merged_id = self._inventory.merge(source_ids, target_id)
        return _EditResult(f"Merged {_describe_candidates(request.candidate_ids)} into object {merged_id}")

    def _split_candidate(self, request: EditRequest) -> _EditResult:
        source_id = request.candidate_ids[0]
        created_id = self._inventory.split(source_id, request.view_keys)
        return _EditResult(f"Split object {created_id} from object {source_id}", created_id)

    def _keep_candidates_apart(self, request: EditRequest) -> _EditResult:
        if len(request.candidate_ids) != 2:
            raise InputError(f"only two objects can be kept apart, not {len(request.candidate_ids)}")
        first_id, second_id = request.candidate_ids
        self._inventory.keep_apart(first_id, second_id)
        return _EditResult(f"Kept objects {first_id} and {second_id} apart")

    def _set_hidden(self, request: EditRequest, hidden: bool) -> _EditResult:
        self._inventory.hide(request.candidate_ids, hidden)
        subject = _describe_candidates(request.candidate_ids)
        return _EditResult(f"Hid {subject}" if hidden else f"Listed {subject} again")

    def _forget_candidates(self, candidate_ids: list[int]) -> str:
        """Erase the candidates, and the undo entries that involve them, because those contain their names."""
        forgotten_ids = {self._inventory.listed(candidate_id).id for candidate_id in candidate_ids}
        self._inventory.forget(candidate_ids)
        for entry in list(self._undo_stack):
            involved_ids = {entry.result.created_id, *(snapshot.id for snapshot in entry.snapshots)}
            if forgotten_ids & involved_ids:
                self._undo_stack.remove(entry)
        return f"Forgot {_describe_candidates(candidate_ids)}"

    def _undo_last_action(self) -> str:
        if not self._undo_stack:
            raise InputError("there is nothing to undo")
        entry = self._undo_stack[-1]  # It stays on the stack after a transient error, such as a locked store.
        try:
            self._inventory.restore_snapshots(entry.snapshots, entry.result.created_id)
        except InputError as error:
            self._undo_stack.pop()
            raise InputError(f"this can no longer be undone: {error}") from error
        self._undo_stack.pop()
        return f"Undone: {entry.result.description}"


def _describe_candidates(candidate_ids: list[int]) -> str:
    return f"object {candidate_ids[0]}" if len(candidate_ids) == 1 else f"{len(candidate_ids)} objects"
