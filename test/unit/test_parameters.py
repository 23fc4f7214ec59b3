"""Presets, overrides and the reference page."""

import subprocess
import sys

import pytest
from helpers.paths import REPOSITORY_ROOT

from kod_proposals.errors import InputError
from kod_proposals.parameters import Parameters, get_declarations
from kod_proposals.presets import load_parameters

PRESET_TEXT = """/kod/tracker:
  ros__parameters:
    max_tracks: 7  # grüße
    key_interval: 1
/**:
  ros__parameters:
    use_sim_time: true
    rectified: True
"""


def test_the_default_preset_equals_the_declared_defaults():
    assert load_parameters() == Parameters()


def test_short_names_are_unambiguous():
    assert len({name.split(".")[1] for name in get_declarations()}) == len(get_declarations())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_preset_in_a_common_encoding_loads_with_an_override(tmp_path, encoding, newline):
    preset_path = tmp_path / "custom.yaml"
    preset_path.write_text(PRESET_TEXT, encoding, newline=newline)
    parameters = load_parameters(str(preset_path), ["threads = 1"])
    assert (parameters.tracker.max_tracks, parameters.tracker.key_interval, parameters.tracker.threads) == (7, 1.0, 1)
    assert parameters.consolidator.rectified is True


@pytest.mark.parametrize(
    ("override", "expected_message"),
    [
        ("tracker.max_traks=3", "did you mean 'tracker.max_tracks'"),
        ("treads=3", "did you mean 'tracker.threads'"),
        ("max_tracks=0", "tracker.max_tracks must be an integer from 1"),
        ("max_tracks=1.5", "an integer"),
        ("birth_score=nan", "from 0 to 1"),
        ("method=best", "learned or saliency or transfer"),
        ("rectified=perhaps", "true or false"),
        ("threads", "not NAME=VALUE"),
    ],
)
def test_an_invalid_override_is_rejected_by_name(override, expected_message):
    with pytest.raises(InputError, match=expected_message):
        load_parameters("default", [override])


@pytest.mark.parametrize("text", ["max_tracks: 3", "a: [", "- 1", "tracker:\n  ros__parameters:\n    max_tracks: [1]"])
def test_an_invalid_preset_is_rejected(tmp_path, text):
    preset_path = tmp_path / "custom.yaml"
    preset_path.write_text(text)
    with pytest.raises(InputError, match=r"custom\.yaml|max_tracks"):
        load_parameters(str(preset_path))


def test_the_reference_page_is_current():
    expected_page = subprocess.check_output([sys.executable, REPOSITORY_ROOT / "tools/parameter_page.py"], text=True)
    assert (REPOSITORY_ROOT / "docs/parameters.md").read_text() == expected_page
