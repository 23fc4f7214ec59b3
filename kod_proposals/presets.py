"""Loads parameters from presets, which are ROS parameter files, and from `NAME=VALUE` overrides."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from difflib import get_close_matches
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

import yaml

from kod_proposals.core.paths import PRESETS_DIRECTORY, expand_user_path
from kod_proposals.errors import InputError
from kod_proposals.parameters import Parameters, get_declarations


class _Assignment(NamedTuple):
    name: str  # With or without its stage.
    text: str  # The value, not yet parsed.


def find_preset_path(preset: str) -> Path:
    """Return the file of `preset`, which is a shipped preset's name or a path."""
    shipped_paths = {path.stem: path for path in PRESETS_DIRECTORY.glob("*.yaml")}
    path = shipped_paths.get(preset) or expand_user_path(preset)
    if not path.is_file():
        raise InputError(f"'{preset}' is neither a file nor one of the presets {', '.join(sorted(shipped_paths))}")
    return path


def load_parameters(preset: str = "default", overrides: Iterable[str] = (), namespace: str | None = None) -> Parameters:
    """Return the defaults, changed by `preset` (a shipped preset's name, or a path) and then by `NAME=VALUE` strings.

    With a node's `namespace`, the preset's entries for other namespaces are ignored.
    """
    declarations = get_declarations()
    default_sections = vars(Parameters())
    changes_by_stage: dict[str, dict[str, object]] = {stage: {} for stage in default_sections}
    for assignment in [*_read_preset(find_preset_path(preset), namespace), *map(_parse_override, overrides)]:
        full_name = resolve_parameter_name(assignment.name)
        stage, short_name = full_name.split(".")
        changes_by_stage[stage][short_name] = _parse_value(assignment.text, declarations[full_name].type)
    sections = {stage: replace(section, **changes_by_stage[stage]) for stage, section in default_sections.items()}
    return Parameters(**sections)


def read_parameter_names(preset: str) -> set[str]:
    """Return the full names of the parameters that `preset` sets."""
    return {resolve_parameter_name(assignment.name) for assignment in _read_preset(find_preset_path(preset), None)}


def resolve_parameter_name(name: str) -> str:
    """Return the full name, such as `tracker.threads`, for a full name or a short one, such as `threads`."""
    full_name_by_spelling = {}
    for full_name in get_declarations():
        full_name_by_spelling[full_name] = full_name
        full_name_by_spelling[full_name.split(".")[1]] = full_name
    if name not in full_name_by_spelling:
        (closest_spelling,) = get_close_matches(name, full_name_by_spelling, n=1, cutoff=0)
        raise InputError(f"there is no parameter '{name}'; did you mean '{full_name_by_spelling[closest_spelling]}'?")
    return full_name_by_spelling[name]


def _parse_override(override: str) -> _Assignment:
    name, separator, text = override.partition("=")
    if not separator:
        raise InputError(f"'{override}' is not NAME=VALUE")
    return _Assignment(name.strip(), text.strip())


def _parse_value(text: str, value_type: object) -> object:
    """Convert `text` to `value_type`. If that fails, return it unchanged, for the section's validation to reject."""
    try:
        if value_type is bool:
            return yaml.SafeLoader.bool_values.get(str(text).lower(), text)
        if value_type is int:
            return int(text)
        if value_type is float:
            return float(text)
    except (ValueError, TypeError):  # A preset's value may also be a list or a mapping.
        pass
    return text


def _read_preset(path: Path, namespace: str | None) -> Iterator[_Assignment]:
    try:
        document = yaml.load(path.read_bytes(), yaml.BaseLoader) or {}
        entries_by_node = {node_key: body["ros__parameters"].items() for node_key, body in document.items()}
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    except (AttributeError, KeyError, TypeError) as error:
        raise InputError(f"{path} is not a ROS parameter file: expected NODE, ros__parameters, NAME: VALUE") from error
    for node_key, entries in entries_by_node.items():
        if namespace is not None and not _matches_namespace(node_key, namespace):
            continue
        stage = node_key.rsplit("/", 1)[-1]
        prefix = "" if stage in ("*", "**") else f"{stage}."
        for name, text in entries:
            if name != "use_sim_time":
                yield _Assignment(prefix + name, text)


def _matches_namespace(node_key: str, namespace: str) -> bool:
    """Return whether a key such as `/**/left/tracker` applies in `namespace`. A key without one applies in all."""
    pattern = "/" + node_key.strip("/")
    namespace_pattern, _, node_name = pattern.rpartition("/")
    return not namespace_pattern or fnmatchcase(f"/{namespace.strip('/')}/{node_name}", pattern.replace("/**/", "*/"))
