"""`kod review`: serves the review app on the loopback interface."""

import logging
import os
import secrets
import signal
import socket
from contextlib import closing
from pathlib import Path

import click

from kod_proposals.cli import options
from kod_proposals.errors import InputError, require_extra

LOOPBACK_ADDRESS = "127.0.0.1"
URL_TOKEN_BYTES = 18


@click.command()
@options.store_path
@click.option("--port", default=0, type=click.IntRange(0, 65535), help="The loopback port; 0 for any free one.")
@click.option(
    "--browser/--no-browser", "should_open_browser", default=True, help="Open the page, if there is a display."
)
@click.option("--allow-people", is_flag=True, help="Show images without checking them for people.")
def review(store_path: Path, port: int, should_open_browser: bool, allow_people: bool) -> None:
    """Serve a page for viewing and correcting the objects in a store, even while a run writes to it."""
    from kod_proposals.inventory.inventory import Inventory

    with require_extra("review", "the review page"):
        from waitress.server import create_server

        from kod_proposals.review.app import make_app

    logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # The requests for a page's images always queue.
    url_token = secrets.token_urlsafe(URL_TOKEN_BYTES)
    with closing(Inventory(store_path, allow_people=allow_people)) as inventory:
        candidate_count = inventory.count_candidates()
        try:
            server_socket = socket.create_server((LOOPBACK_ADDRESS, port))
        except OSError as error:
            raise InputError(f"port {port} cannot be used: {error.strerror}") from error
        server = create_server(make_app(inventory, store_path, url_token), sockets=[server_socket])
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        url = f"http://{LOOPBACK_ADDRESS}:{server_socket.getsockname()[1]}/{url_token}/"
        click.echo(f"{candidate_count} objects: {url}\nCtrl-C ends it.")
        if should_open_browser and (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
            click.launch(url)
        server.run()
