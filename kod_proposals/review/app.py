"""The Flask app of `kod review`. The server renders all HTML; the script only selects, posts and refreshes."""

import math
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path

from flask import Blueprint, Flask, Response, abort, request, send_file, url_for

from kod_proposals.errors import USER_FACING_ERRORS, InputError
from kod_proposals.inventory.inventory import Inventory
from kod_proposals.inventory.records import CandidateRecord, Change
from kod_proposals.observation.views import View
from kod_proposals.results.serialisation import (
    JsonObject,
    serialise_answer,
    serialise_change,
    serialise_stored_candidate,
    serialise_view,
)
from kod_proposals.review.editor import EditRequest, InventoryEditor
from kod_proposals.review.security import install_security_hooks
from kod_proposals.visualisation.report import TEMPLATES_DIRECTORY, make_template_environment
from kod_proposals.visualisation.top_down_map import MAX_MARKER_COUNT, TopDownMap, build_top_down_map

CARDS_PER_PAGE = 60
MAX_DUPLICATE_PAIR_COUNT = 30
MAX_DISPLAYED_VIEW_COUNT = 120


def make_app(inventory: Inventory, store_path: Path, secret: str) -> Flask:
    """Return the app for `inventory`, whose file is `store_path`. Every URL starts with `/<secret>/`."""
    pages = ReviewPages(inventory, store_path)
    handlers: dict[str, Callable[..., Response | str]] = {
        "/": pages.render_objects,
        "/hidden": pages.render_hidden,
        "/objects/<int:candidate_id>": pages.render_object,
        "/duplicates": pages.render_duplicates,
        "/changes": pages.render_changes,
        "/forget-preview": pages.render_forget_preview,
        "/views/<int:view_key>.jpg": pages.get_view_image,
        "/places/<int:run_number>/<int:candidate_id>.jpg": pages.get_location_image,
        "/style.css": pages.get_stylesheet,
        "/revision": pages.get_revision,
    }
    blueprint = Blueprint("pages", __name__)
    for rule, handler in handlers.items():
        blueprint.add_url_rule(rule, view_func=handler)
    blueprint.add_url_rule("/do/<action>", view_func=pages.apply_action, methods=["POST"])
    for error_type in USER_FACING_ERRORS:
        blueprint.register_error_handler(error_type, pages.render_error)
    app = Flask(__name__, static_url_path=f"/{secret}/static")
    app.register_blueprint(blueprint, url_prefix=f"/{secret}")
    install_security_hooks(app, secret)
    return app


class ReviewPages:
    """The request handlers. Each method's name is its Flask endpoint."""

    def __init__(self, inventory: Inventory, store_path: Path) -> None:
        self._inventory = inventory
        self._store_path = store_path
        self._editor = InventoryEditor(inventory)
        self._templates = make_template_environment(Path(__file__).parent / "templates")

    def render_objects(self, hidden: bool = False) -> Response:
        """Return one page of the ranking, selected by the query arguments `name` and `page`."""
        revision = self.get_revision()
        name = request.args.get("name", "").strip()
        candidate_count = self._inventory.count_candidates(hidden, name)
        last_page = max(math.ceil(candidate_count / CARDS_PER_PAGE), 1)
        page = min(max(request.args.get("page", 1, int), 1), last_page)
        catalogue = self._inventory.catalogue(hidden, name, CARDS_PER_PAGE, CARDS_PER_PAGE * (page - 1))
        cards = [_serialise_card(candidate, view) for candidate, view in catalogue]
        return self._render_template(
            "objects.html",
            revision,
            candidates=cards,
            candidate_count=candidate_count,
            page=page,
            last_page=last_page,
            top_down_map=self._build_ranking_map(cards, hidden, name),
            name=name,
            hidden=hidden,
        )

    def render_hidden(self) -> Response:
        """Return one page of the hidden candidates."""
        return self.render_objects(hidden=True)

    def render_object(self, candidate_id: int) -> Response:
        """Return the detail page of one candidate."""
        revision = self.get_revision()
        card = self._fetch_card(candidate_id)
        changes = [self._serialise_change(change) for change in self._inventory.changes(candidate=candidate_id)]
        return self._render_template(
            "object.html",
            revision,
            candidate=card,
            views=[serialise_view(view) for view in self._inventory.views(candidate_id, MAX_DISPLAYED_VIEW_COUNT)],
            answers=[serialise_answer(answer) for answer in self._inventory.answers(candidate_id)],
            changes=changes,
            top_down_map=build_top_down_map([card], self._inventory.paths(), changes),
        )

    def render_duplicates(self) -> Response:
        """Return the page of candidate pairs that may be one object."""
        revision = self.get_revision()
        pairs = self._inventory.find_duplicates(MAX_DUPLICATE_PAIR_COUNT)
        card_pairs = [(self._fetch_card(first.id), self._fetch_card(second.id)) for first, second in pairs]
        return self._render_template("duplicates.html", revision, pairs=card_pairs)

    def render_changes(self) -> Response:
        """Return the changes of the run in the query argument `visit`, by default the last run."""
        revision = self.get_revision()
        run_number = request.args.get("visit", self._get_last_run_number(), int)
        changes = [self._serialise_change(change) for change in self._inventory.changes(run=run_number)]
        candidates = [serialise_stored_candidate(self._inventory.listed(change["id"])) for change in changes]
        trajectories = [trajectory for trajectory in self._inventory.paths() if trajectory.run == run_number]
        return self._render_template(
            "changes.html",
            revision,
            runs=self._inventory.runs()[::-1],
            run_number=run_number,
            changes=changes,
            top_down_map=build_top_down_map(candidates, trajectories, changes),
        )

    def render_forget_preview(self) -> Response:
        """Return the part of the dialog that shows the images which forgetting the `id` arguments would alter."""
        preview = self._inventory.preview_forget(request.args.getlist("id", int))
        return self._render_template("forget_preview.html", "", preview=preview)

    def render_error(self, error: Exception) -> tuple[Response, int]:
        """Return the message of `error`: as plain text for a POST request, and otherwise as a page."""
        if request.method == "POST":
            return Response(str(error), mimetype="text/plain"), HTTPStatus.CONFLICT
        status = HTTPStatus.NOT_FOUND if isinstance(error, InputError) else HTTPStatus.SERVICE_UNAVAILABLE
        return self._render_template("error.html", "", error=str(error)), status

    def get_view_image(self, view_key: int) -> Response:
        """Return the crop of a stored view."""
        return Response(self._inventory.get_view(view_key).jpeg, mimetype="image/jpeg")

    def get_location_image(self, run_number: int, candidate_id: int) -> Response:
        """Return the image of a candidate's location before the object appeared, or after it was gone."""
        for change in self._inventory.changes(run=run_number, candidate=candidate_id):
            for view in (change.before, change.after):
                if view and not view.key:
                    return Response(view.jpeg, mimetype="image/jpeg")
        abort(HTTPStatus.NOT_FOUND)

    def get_stylesheet(self) -> Response:
        """Return the style sheet that the report also uses."""
        return send_file(TEMPLATES_DIRECTORY / "style.css")

    def get_revision(self) -> str:
        """Return a token that changes whenever any process writes to the store."""
        return str(self._store_path.stat().st_mtime_ns)

    def apply_action(self, action: str) -> Response:
        """Apply `action` to the form's `id`, `name` and `view` fields, and return its description."""
        edit_request = EditRequest(
            candidate_ids=request.form.getlist("id", int),
            name=request.form.get("name", "").strip(),
            view_keys=tuple(request.form.getlist("view", int)),
        )
        return Response(self._editor.apply_action(action, edit_request), mimetype="text/plain")

    def _get_last_run_number(self) -> int:
        return max((run.number for run in self._inventory.runs()), default=0)

    def _fetch_card(self, candidate_id: int) -> JsonObject:
        return _serialise_card(*self._inventory.fetch(candidate_id))

    def _build_ranking_map(self, cards: list[JsonObject], hidden: bool, name: str) -> TopDownMap | None:
        """Return the map of `cards`, the best candidates of the other pages, and the last run's changes."""
        candidates = {card["id"]: card for card in cards}
        for candidate in self._inventory.ranking(True, hidden, name, MAX_MARKER_COUNT):
            candidates[candidate.id] = serialise_stored_candidate(candidate)
        changes = self._inventory.changes(run=self._get_last_run_number())
        if hidden or name:
            changes = [change for change in changes if change.id in candidates]
        serialised_changes = [self._serialise_change(change) for change in changes]
        return build_top_down_map(list(candidates.values()), self._inventory.paths(), serialised_changes)

    def _serialise_change(self, change: Change) -> JsonObject:
        return serialise_change(change, self._inventory.listed(change.id)) | {
            "before": _get_change_image_url(change, change.before),
            "after": _get_change_image_url(change, change.after),
        }

    def _render_template(self, template_name: str, revision: str, **variables: object) -> Response:
        """Render a template. Get `revision` before reading the store, so that the script misses no write."""
        page = self._templates.get_template(template_name).render(
            title=self._store_path.name,
            revision=revision,
            undo_description=self._editor.undo_description,
            endpoint=request.endpoint,
            url_for=url_for,
            get_object_url=_get_object_url,
            **variables,
        )
        return Response(page.encode(errors="replace"), mimetype="text/html")


def _serialise_card(candidate: CandidateRecord, view: View) -> JsonObject:
    image_url = url_for(".get_view_image", view_key=view.key)
    return serialise_stored_candidate(candidate) | serialise_view(view) | {"image_url": image_url}


def _get_change_image_url(change: Change, view: View | None) -> str | None:
    if view is None:
        return None
    if view.key:
        return url_for(".get_view_image", view_key=view.key)
    return url_for(".get_location_image", run_number=change.run, candidate_id=change.id)


def _get_object_url(candidate_id: int) -> str:
    return url_for(".render_object", candidate_id=candidate_id)
