"""The consolidator node's services: the inventory's public methods, and the export."""

import os
from contextlib import suppress
from pathlib import Path

import kod_proposals.srv as srv
from kod_proposals.consolidator import Consolidator
from kod_proposals.core.paths import expand_user_path
from kod_proposals.errors import InputError
from kod_proposals.inventory.records import Answer, CandidateRecord
from kod_proposals.inventory.storage.connection import StoreBusyError
from kod_proposals.nodes.base_node import BaseNode
from kod_proposals.nodes.conversions import to_crop_message, to_goal_message, to_location_message, to_time_message
from kod_proposals.nodes.publishers import ConsolidatorPublishers
from kod_proposals.results.run_writer import write_run_results


def _resolve_export_directory(export_root: str, requested_path: str) -> Path:
    """Resolve `requested_path`, and reject it outside `export_root`: anyone on the network can call `export`."""
    if not export_root:
        raise InputError("export is off, because the parameter export_folder is empty")
    root = Path(os.path.realpath(expand_user_path(export_root)))
    directory = Path(os.path.realpath(root / expand_user_path(requested_path)))
    if not directory.is_relative_to(root):
        raise InputError(f"Export.folder={requested_path!r} is outside {root}, which the parameter export_folder names")
    return directory


def _describe_suggestion(record: CandidateRecord) -> str:
    if record.suggestion is None:
        return ""
    return f"a person's decision stands; a recogniser suggests '{record.suggestion.name}'"


class InventoryServices:
    """Creates the services on `node`. The files in `srv/` document their requests and responses."""

    def __init__(self, node: BaseNode, consolidator: Consolidator, publishers: ConsolidatorPublishers) -> None:
        self._consolidator = consolidator
        self._inventory = consolidator.inventory
        self._publishers = publishers
        self._default_title = node.get_namespace()
        node.create_guarded_service(srv.GetCandidate, "get_candidate", self._handle_get_candidate)
        node.create_guarded_service(srv.WhereIs, "where_is", self._handle_where_is)
        node.create_guarded_service(srv.TakeQuery, "take_query", self._handle_take_query)
        node.create_guarded_service(srv.PutOff, "put_off", self._handle_put_off)
        node.create_guarded_service(srv.SetName, "set_name", self._handle_set_name)
        node.create_guarded_service(srv.Merge, "merge", self._handle_merge)
        node.create_guarded_service(srv.Split, "split", self._handle_split)
        node.create_guarded_service(srv.Hide, "hide", self._handle_hide)
        node.create_guarded_service(srv.Forget, "forget", self._handle_forget)
        node.create_guarded_service(srv.Export, "export", self._handle_export)

    def _handle_get_candidate(self, request: srv.GetCandidate.Request, response: srv.GetCandidate.Response) -> None:
        record, best_view = self._inventory.fetch(request.id)
        response.crop = to_crop_message(record.id, best_view)
        response.score = record.score
        response.hidden = record.hidden
        response.name, response.confidence = record.answer or ("", 0.0)
        response.location = to_location_message(record.location)
        response.message = _describe_suggestion(record)
        if request.all_views:
            views = self._inventory.views(record.id, limit=-1, all_runs=True)
            response.views = [to_crop_message(record.id, view) for view in views]

    def _handle_where_is(self, request: srv.WhereIs.Request, response: srv.WhereIs.Response) -> None:
        results = self._inventory.where(request.name or request.id)
        record, goal = results[0]
        response.id = record.id
        response.name = record.answer.name if record.answer else ""
        response.others = [other_record.id for other_record, _ in results if other_record.id != record.id]
        response.location = to_location_message(record.location)
        response.last_seen = to_time_message(round((record.last_seen or 0) * 1e9))
        if record.location is None or goal is None:
            raise InputError(f"object {record.id} has no location; that needs the camera's calibration and poses")
        if record.gone:
            raise InputError(f"object {record.id} is gone: its position has since been observed as free space")
        response.goal = to_goal_message(record.location.frame_id, goal)

    def _handle_take_query(self, request: srv.TakeQuery.Request, response: srv.TakeQuery.Response) -> None:
        query = self._inventory.take_query(request.lease, request.twins)
        if query:
            response.crop = to_crop_message(query.id, query.view)
            response.score = query.score
            response.found = True

    def _handle_put_off(self, request: srv.PutOff.Request, _response: srv.PutOff.Response) -> None:
        self._inventory.put_off(request.id, request.seconds)

    def _handle_set_name(self, request: srv.SetName.Request, response: srv.SetName.Response) -> None:
        is_abstention = request.view and not request.name
        answer = None if is_abstention else Answer(request.name, request.confidence)
        response.id = self._inventory.answer(request.id, answer, request.view or None)
        response.message = _describe_suggestion(self._inventory.listed(response.id))

    def _handle_merge(self, request: srv.Merge.Request, response: srv.Merge.Response) -> None:
        response.id = self._inventory.merge(request.ids, request.into)

    def _handle_split(self, request: srv.Split.Request, response: srv.Split.Response) -> None:
        response.id = self._inventory.split(request.id, request.views)

    def _handle_hide(self, request: srv.Hide.Request, _response: srv.Hide.Response) -> None:
        self._inventory.hide(request.ids, request.hidden)

    def _handle_forget(self, request: srv.Forget.Request, _response: srv.Forget.Response) -> None:
        self._inventory.forget(request.ids)
        with suppress(StoreBusyError):  # The objects are erased, and the next timer callback publishes the lists.
            self._publishers.publish_lists(immediately=True)

    def _handle_export(self, request: srv.Export.Request, response: srv.Export.Response) -> None:
        if not request.folder:
            raise InputError("Export.folder must not be empty")
        if len(request.stamps) != len(request.numbers):
            raise InputError(
                f"Export.stamps has {len(request.stamps)} entries and Export.numbers has {len(request.numbers)}; "
                "the lengths must be equal"
            )
        output_directory = _resolve_export_directory(self._consolidator.parameters.export_folder, request.folder)
        if request.finish:
            self._publishers.publish_events(self._consolidator.finish())
        frame_numbers = dict(zip(request.stamps, request.numbers, strict=True))
        title = request.title or self._default_title
        candidate_count = write_run_results(self._inventory, output_directory, title, frame_numbers)
        response.message = f"{candidate_count} candidates: {output_directory / 'report.html'}"
