"""A run or a batch that a signal terminates loses none of its results."""

import json
import os
import signal
import subprocess
from contextlib import closing

import pytest
from helpers.processes import KOD_COMMAND, wait_while_running

from kod_proposals.codecs.image import encode_image
from kod_proposals.inventory.inventory import Inventory


@pytest.fixture(scope="module")
def long_input(tmp_path_factory, demo_frames):
    """An image directory that is too long for a run to finish before the signal."""
    directory = tmp_path_factory.mktemp("long_input") / "frames"
    directory.mkdir()
    (directory / "0.jpg").write_bytes(encode_image(demo_frames[0].image, ".jpg"))
    for number in range(1, 20_000):
        (directory / f"{number}.jpg").hardlink_to(directory / "0.jpg")
    return directory


def read_new_ids(output_directory):
    events = map(json.loads, (output_directory / "events.jsonl").read_text().splitlines())
    return {event["id"] for event in events if event["event"] == "new"}


def count_open_queries(store_path):
    with closing(Inventory(store_path)) as inventory:
        return inventory.open_queries()


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGTERM])
def test_the_next_run_writes_the_events_of_a_terminated_run(run_kod, long_input, tmp_path, signal_number):
    output_directory = tmp_path / "out"
    store_path = tmp_path / "store"
    options = ["-o", output_directory, "--store", store_path]
    with subprocess.Popen([*KOD_COMMAND, "run", long_input, *options], stdout=subprocess.DEVNULL) as process:
        wait_while_running(process, lambda: output_directory.exists() and count_open_queries(store_path))
        process.send_signal(signal_number)
    assert (process.returncode, (output_directory / "events.jsonl").exists()) in [(-9, False), (143, True)]
    with closing(Inventory(store_path)) as inventory:
        announced_ids = {event.id for event in inventory.events() if event.event == "new"}
    assert announced_ids

    run_kod("run", long_input / "0.jpg", *options)
    assert read_new_ids(output_directory) >= announced_ids
    run_kod("run", long_input / "0.jpg", *options)
    assert not read_new_ids(output_directory) & announced_ids


@pytest.mark.parametrize(("signal_number", "send_signal"), [(signal.SIGINT, os.killpg), (signal.SIGTERM, os.kill)])
def test_a_terminated_batch_writes_its_partial_results(long_input, tmp_path, signal_number, send_signal):
    links = [tmp_path / name for name in "abc"]
    for link in links:
        link.symlink_to(long_input)
    output_directory = tmp_path / "out"
    command = [*KOD_COMMAND, "run", *links, "-o", output_directory]
    started_names = ["a", "b"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as process:
        wait_while_running(process, lambda: all((output_directory / name).exists() for name in started_names))
        send_signal(process.pid, signal_number)
        stdout = process.communicate()[0]
    assert process.returncode == 128 + signal_number
    assert stdout.count("up to the interruption") == 2
    assert "not begun" in stdout
    assert sorted(path.parent.name for path in output_directory.glob("*/candidates.json")) == started_names
    assert not list(output_directory.glob(".*"))
