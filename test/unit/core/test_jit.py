"""The adapter to numba's private cache. A numba release that changes that API fails here."""

import subprocess
import sys

import pytest
from helpers.paths import REPOSITORY_ROOT

# Prints the cache hits of two consecutive compilations in each scenario.
SCRIPT = """
from pathlib import Path

import numba

from kod_proposals.core.jit import kernel


def double(number):
    return 2 * number


def count_cache_hits():
    compiled = kernel(double)
    assert compiled(2) == 4
    return sum(compiled.stats.cache_hits.values())


def print_scenario(name):
    print(name, count_cache_hits(), count_cache_hits())


def overwrite_cache_files(pattern, content):
    for path in Path("cache").rglob(pattern):
        path.write_bytes(content)


print_scenario("empty_cache")
overwrite_cache_files("*.nbi", b"")
print_scenario("corrupt_index")
overwrite_cache_files("*.nbc", b"junk")
print_scenario("corrupt_code")
numba.config.CACHE_DIR = "blocked/cache"
print_scenario("unwritable_cache")
"""


@pytest.fixture(scope="module")
def script_result(tmp_path_factory):
    directory = tmp_path_factory.mktemp("jit")
    script_path = directory / "scenarios.py"
    script_path.write_text(SCRIPT)
    for name in ("blocked", "__pycache__"):  # Unlike permissions, a file at a directory's path also stops root.
        (directory / name).touch()
    environment = {"PYTHONPATH": REPOSITORY_ROOT, "NUMBA_CACHE_DIR": "cache", "XDG_CACHE_HOME": directory / "blocked"}
    result = subprocess.run(
        [sys.executable, script_path], cwd=directory, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result


@pytest.mark.parametrize("scenario", ["empty_cache", "corrupt_index", "corrupt_code"])
def test_the_cache_is_rebuilt_and_then_used(script_result, scenario):
    assert f"{scenario} 0 1" in script_result.stdout.splitlines()


def test_an_unwritable_cache_is_skipped_with_one_warning(script_result):
    assert "unwritable_cache 0 0" in script_result.stdout.splitlines()
    assert script_result.stderr.count("NUMBA_CACHE_DIR") == 1
