"""Directories of the checkout."""

from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[2]
TEST_DATA_DIRECTORY = REPOSITORY_ROOT / "test" / "data"
