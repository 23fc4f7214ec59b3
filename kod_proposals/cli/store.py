"""`kod store`: queries and corrects a store."""

import json
import sys
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

import click

from kod_proposals.cli import options
from kod_proposals.errors import InputError

if TYPE_CHECKING:
    from kod_proposals.inventory.inventory import Inventory

NO_LIMIT = -1  # As in SQLite's LIMIT clause.

_candidate_id_argument = click.argument("candidate_id", type=int, metavar="ID")
_candidate_ids_argument = click.argument("candidate_ids", type=int, nargs=-1, required=True, metavar="ID...")


def _open_inventory(store_path: Path, read_only: bool = False, allow_people: bool = False) -> "closing[Inventory]":
    from kod_proposals.inventory.inventory import Inventory

    return closing(Inventory(store_path, read_only, allow_people))


@click.group()
def store() -> None:
    """List, export and correct the objects in a store, even while a run writes to it."""


@store.command("list")
@options.store_path
@click.option("--name", default="", metavar="TEXT", help="Only the objects whose names contain these complete words.")
@click.option("--hidden", is_flag=True, help="Only the hidden objects.")
@click.option("-n", "--limit", type=click.IntRange(1, 2**31), help="The maximum number of objects.")
def list_objects(store_path: Path, name: str, hidden: bool, limit: int | None) -> None:
    """Print one line of JSON for each object, in descending order of score."""
    from kod_proposals.results.serialisation import serialise_stored_candidate, serialise_view

    with _open_inventory(store_path, read_only=True) as inventory:
        for record, view in inventory.catalogue(hidden=hidden, name=name, limit=limit or NO_LIMIT):
            click.echo(json.dumps(serialise_stored_candidate(record) | serialise_view(view)))


@store.command("show")
@options.store_path
@_candidate_id_argument
def show_object(store_path: Path, candidate_id: int) -> None:
    """Print one object as JSON, with all its views and answers."""
    from kod_proposals.results.serialisation import serialise_answer, serialise_stored_candidate, serialise_view

    with _open_inventory(store_path, read_only=True) as inventory:
        details = {
            "views": [serialise_view(view) for view in inventory.views(candidate_id, NO_LIMIT)],
            "answers": [serialise_answer(answer) for answer in inventory.answers(candidate_id)],
        }
        click.echo(json.dumps(serialise_stored_candidate(inventory.listed(candidate_id)) | details))


@store.command("where")
@options.store_path
@click.argument("query", metavar="NAME|ID")
def locate_objects(store_path: Path, query: str) -> None:
    """Print one line of JSON for each match: its location, its last sighting, and a goal pose with a view of it."""
    from kod_proposals.results.serialisation import serialise_stored_candidate

    with _open_inventory(store_path, read_only=True) as inventory:
        for record, goal in inventory.where(int(query) if query.isdecimal() else query):
            goal_pose = goal and {"position": goal[:3], "yaw": goal[3]}
            click.echo(json.dumps(serialise_stored_candidate(record) | {"goal": goal_pose}))


@store.command("changes")
@options.store_path
def list_changes(store_path: Path) -> None:
    """Print one line of JSON for each change that a run has detected, oldest first."""
    from kod_proposals.results.serialisation import serialise_change

    with _open_inventory(store_path, read_only=True) as inventory:
        for change in inventory.changes():
            click.echo(json.dumps(serialise_change(change, inventory.listed(change.id))))


@store.command("runs")
@options.store_path
def list_runs(store_path: Path) -> None:
    """Print one line of JSON for each run, with the frame count of each camera."""
    with _open_inventory(store_path, read_only=True) as inventory:
        for run in inventory.runs():
            click.echo(json.dumps(run._asdict()))


@store.command("export")
@options.store_path
@options.output_directory
@click.option("--allow-people", is_flag=True, help="Do not redact the crops that were stored with people in them.")
def export_results(store_path: Path, output: Path, allow_people: bool) -> None:
    """Write an output directory as `kod run` does, with all runs concatenated."""
    from kod_proposals.results.run_writer import write_run_results

    with _open_inventory(store_path, read_only=True, allow_people=allow_people) as inventory:
        candidate_count = write_run_results(inventory, output, store_path.name)
    click.echo(f"{candidate_count} candidates: {output / 'report.html'}")


@store.command("name")
@options.store_path
@_candidate_id_argument
@click.argument("name", required=False)
@click.option("--confidence", default=1.0, help="From 0 to 1.")
@click.option("--not-an-object", is_flag=True, help="Instead of a name: record that it is not an object.")
@click.option("--ask-again", is_flag=True, help="Instead of a name: remove its name, and open a query.")
def name_object(
    store_path: Path, candidate_id: int, name: str | None, confidence: float, not_an_object: bool, ask_again: bool
) -> None:
    """Name an object, which closes its queries."""
    from kod_proposals.inventory.records import NOT_AN_OBJECT, Answer

    if [name is not None, not_an_object, ask_again].count(True) != 1:
        raise InputError("give either a name or --not-an-object or --ask-again")
    with _open_inventory(store_path) as inventory:
        if ask_again:
            inventory.reopen(candidate_id)
        else:
            inventory.answer(candidate_id, Answer(NOT_AN_OBJECT if name is None else name, confidence))


@store.command("merge")
@options.store_path
@_candidate_id_argument
@_candidate_ids_argument
def merge_objects(store_path: Path, candidate_id: int, candidate_ids: tuple[int, ...]) -> None:
    """Merge objects into the one with the first id."""
    with _open_inventory(store_path) as inventory:
        click.echo(inventory.merge(candidate_ids, candidate_id))


@store.command("split")
@options.store_path
@_candidate_id_argument
@click.option("--view", "view_keys", type=int, multiple=True, metavar="KEY", help="A view that shows another object.")
def split_object(store_path: Path, candidate_id: int, view_keys: tuple[int, ...]) -> None:
    """Undo the merge of ID, or create an object from some of its views. Print that object's id."""
    with _open_inventory(store_path) as inventory:
        click.echo(inventory.split(candidate_id, view_keys))


@store.command("hide")
@options.store_path
@_candidate_ids_argument
@click.option("--undo", is_flag=True, help="List them again.")
def hide_objects(store_path: Path, candidate_ids: tuple[int, ...], undo: bool) -> None:
    """Remove false positives from the list, in later runs too."""
    with _open_inventory(store_path) as inventory:
        inventory.hide(candidate_ids, not undo)


@store.command("forget")
@options.store_path
@_candidate_ids_argument
@click.option("--dry-run", is_flag=True, help="Only print which images would be affected.")
@click.option("-y", "--yes", "is_confirmed", is_flag=True, help="Do not ask for confirmation on a terminal.")
def forget_objects(store_path: Path, candidate_ids: tuple[int, ...], dry_run: bool, is_confirmed: bool) -> None:
    """Erase objects with their crops, names and events, and redact them in other images."""
    from kod_proposals.results.serialisation import serialise_forget_preview

    with _open_inventory(store_path, read_only=dry_run) as inventory:
        click.echo("\n".join(serialise_forget_preview(inventory.preview_forget(candidate_ids))))
        if dry_run:
            return
        if sys.stdin.isatty() and sys.stdout.isatty() and not is_confirmed:
            click.confirm("This cannot be undone. Continue?", abort=True)
        inventory.forget(candidate_ids)


@store.command("reset-map")
@options.store_path
def reset_map(store_path: Path) -> None:
    """Delete all locations, for a robot that has a new map. Ids and names remain."""
    with _open_inventory(store_path) as inventory:
        inventory.reset_map()


@store.command("clean")
@options.store_path
def clean_store(store_path: Path) -> None:
    """Redact the people in a store that was written without the person check. No object is deleted."""
    with _open_inventory(store_path) as inventory:
        candidate_ids = inventory.redact_people()
    click.echo(f"{len(candidate_ids)} objects may be people, and are now mostly redacted")
    if candidate_ids:
        click.echo(f"Review them, and erase the people with `kod store forget`: {' '.join(map(str, candidate_ids))}")
