"""`kod recognise`: sends a store's open queries to a recogniser."""

from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from kod_proposals.cli import options
from kod_proposals.cli.error_handling import exit_for_signal
from kod_proposals.core.shutdown import StopToken
from kod_proposals.errors import InputError, to_printable_line
from kod_proposals.parameters import RecogniserParameters

if TYPE_CHECKING:
    from kod_proposals.inventory.inventory import Inventory
    from kod_proposals.inventory.records import Answer

_DEFAULTS = RecogniserParameters()


@click.command()
@options.store_path
@click.option(
    "--openai", "openai_url", metavar="URL", help="An OpenAI-compatible endpoint, such as http://localhost:11434/v1."
)
@click.option("--http", "http_url", metavar="URL", help="A service that receives a JPEG by POST and returns JSON.")
@click.option("--local", "is_local", is_flag=True, help="A model on this machine.")
@click.option("--model", default="", metavar="NAME", help="The endpoint's model; for --local, a hub name or directory.")
@click.option("--vocabulary", default="", metavar="FILE", help="For --local: the names to choose from, one per line.")
@click.option(
    "--key-variable", default=_DEFAULTS.key_variable, metavar="NAME", help="The environment variable with the API key."
)
@click.option("--min-confidence", default=_DEFAULTS.min_confidence, help="An answer below this sets no name.")
@click.option("--timeout", default=_DEFAULTS.timeout, help="The timeout for one answer, in seconds.")
@click.option("--patience", default=_DEFAULTS.patience, help="Exit after this many seconds of continuous failure.")
@click.option(
    "--twins/--no-twins", default=_DEFAULTS.twins, help="Copy the name of an identical-looking object, without a query."
)
@click.option("--again", "should_retry", is_flag=True, help="Also query the objects whose answers set no name.")
@click.option("--follow", "should_follow", is_flag=True, help="Wait for a running robot's queries, until Ctrl-C.")
def recognise(
    store_path: Path,
    openai_url: str | None,
    http_url: str | None,
    is_local: bool,
    should_retry: bool,
    should_follow: bool,
    **parameter_values: Any,
) -> None:
    """Name the objects in a store, in descending order of score, with a recogniser of your choice."""
    from kod_proposals.inventory.inventory import Inventory
    from kod_proposals.recognition.factory import open_recogniser
    from kod_proposals.recognition.worker import RecognitionWorker

    method = _select_method(openai_url, http_url, is_local)
    parameters = RecogniserParameters(method=method, url=openai_url or http_url or "", **parameter_values)
    stop = StopToken()
    query_count = 0
    named_count = 0
    with closing(Inventory(store_path)) as inventory:
        recogniser = open_recogniser(parameters)
        if should_retry:
            _reopen_unnamed_candidates(inventory)
        with stop.handle_signals():
            worker = RecognitionWorker(inventory, recogniser, parameters, stop.is_requested)
            for candidate_id, answer in worker.run(should_follow):
                query_count += 1
                if answer is not None:
                    named_count += 1
                click.echo(f"object {candidate_id}: {_describe_answer(inventory, candidate_id, answer)}")
        click.echo(f"{query_count} asked, {named_count} of them named, {inventory.open_queries()} still open")
    if stop.signal_number and not should_follow:
        exit_for_signal(stop.signal_number)


def _select_method(openai_url: str | None, http_url: str | None, is_local: bool) -> str:
    is_selected_by_method = {"openai": openai_url is not None, "http": http_url is not None, "local": is_local}
    methods = [method for method, is_selected in is_selected_by_method.items() if is_selected]
    if len(methods) != 1:
        raise InputError("name one recogniser: --openai URL with --model, or --http URL, or --local")
    return methods[0]


def _reopen_unnamed_candidates(inventory: "Inventory") -> None:
    for record in inventory.ranking(all_runs=True):
        if record.answer is None and inventory.answers(record.id):
            inventory.reopen(record.id)


def _describe_answer(inventory: "Inventory", candidate_id: int, answer: "Answer | None") -> str:
    if answer is None:
        return "no name"
    description = f"{to_printable_line(answer.name)} ({answer.confidence:.2f})"
    if _is_suggestion(inventory, candidate_id):
        description += ", kept as a suggestion because a person has decided otherwise"
    return description


def _is_suggestion(inventory: "Inventory", candidate_id: int) -> bool:
    """Return whether the latest answer contradicts a person's decision."""
    try:
        return inventory.listed(candidate_id).suggestion is not None
    except InputError:  # Another process has erased the candidate.
        return False
