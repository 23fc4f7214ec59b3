"""Fixtures that all test directories share."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from helpers.paths import REPOSITORY_ROOT
from helpers.processes import KOD_COMMAND
from hypothesis import settings

from kod_proposals.demo.scene import render_demo_frames
from kod_proposals.demo.visits import render_visit_frames
from kod_proposals.io.bag.writer import write_bag
from kod_proposals.presets import load_parameters
from kod_proposals.running import Job

COMMAND_TIMEOUT_S = 300

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def demo_frames():
    """One second of the demo scene."""
    return list(render_demo_frames(1.0))


@pytest.fixture(scope="session")
def run_kod():
    """A function that runs `kod` in a subprocess."""

    def run_command(*arguments, expect_error=False):
        """Return the standard output or, with `expect_error`, the one-line error message."""
        command = [*KOD_COMMAND, *map(str, arguments)]
        result = subprocess.run(command, capture_output=True, text=True, cwd=REPOSITORY_ROOT, timeout=COMMAND_TIMEOUT_S)
        if not expect_error:
            assert result.returncode == 0, result.stderr
            return result.stdout
        assert result.returncode != 0
        assert len(result.stderr.splitlines()) == 1, result.stderr
        return result.stderr

    return run_command


@pytest.fixture(scope="session")
def demo_video(tmp_path_factory, run_kod):
    """Two seconds of the demo scene, at a path with a space and a non-ASCII character."""
    path = tmp_path_factory.mktemp("video") / "work shöp.mp4"
    run_kod("demo", path, "--seconds", 2)
    return path


@pytest.fixture(scope="session")
def demo_run_directory(tmp_path_factory, run_kod, demo_video):
    """The output directory of a run on `demo_video`. Tests must not modify it."""
    directory = tmp_path_factory.mktemp("result")
    run_kod("run", demo_video, "-o", directory, "--video", directory / "overlay.mp4")
    return directory


@pytest.fixture(scope="session")
def visit_duration_s():
    """The duration of each visit in `visits_directory`."""
    return 4


@pytest.fixture(scope="session")
def visits_directory(tmp_path_factory, visit_duration_s):
    """The `store` of the demo's two visits, and their outputs `day1` and `day2`. Tests must not modify them."""
    directory = tmp_path_factory.mktemp("visits")
    for day in (1, 2):
        write_bag(directory / "bag", render_visit_frames(day, visit_duration_s))
        parameters = load_parameters("default", [f"store={directory / 'store'}"])
        Job(directory / "bag", directory / f"day{day}", parameters).run()
        shutil.rmtree(directory / "bag")
    return directory


@pytest.fixture(scope="session")
def browser():
    """A headless Chromium that resolves no host name but localhost."""
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("needs chromium and chromedriver, which only root can install")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for flag in (
        "headless",
        "no-sandbox",
        "disable-dev-shm-usage",
        "host-resolver-rules=MAP * ~NOTFOUND , EXCLUDE localhost",
    ):
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


@pytest.fixture(scope="session")
def labelled_data_directory():
    """The directory that the environment variable KOD_DATA names."""
    if not os.environ.get("KOD_DATA"):
        pytest.skip("needs the labelled data: make test DATA=DIRECTORY")
    return Path(os.environ["KOD_DATA"]).resolve()
