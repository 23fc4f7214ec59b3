"""The directories of the shipped models and presets, and `~` expansion."""

import os
from pathlib import Path

PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]
MODELS_DIRECTORY = PACKAGE_DIRECTORY / "models"
# An installed package holds a copy of the checkout's config directory.
PRESETS_DIRECTORY = (
    PACKAGE_DIRECTORY / "config" if (PACKAGE_DIRECTORY / "config").is_dir() else PACKAGE_DIRECTORY.parent / "config"
)


def expand_user_path(path: str | Path) -> Path:
    """Expand a leading `~` or `~user` as a shell does. Use this for every path that a user supplies.

    A name such as `~draft.store` stays unchanged, whereas `Path.expanduser` raises RuntimeError for it.
    """
    return Path(os.path.expanduser(path))  # noqa: PTH111
