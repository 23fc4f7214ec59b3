"""The public names of version 0.1.0 still exist. Names may be added.

The names are in strings and in data files, so that a rename in the source does not also rename them here.
"""

import inspect
import json
import re
from operator import attrgetter
from pkgutil import resolve_name

import click
import pytest
from helpers.paths import REPOSITORY_ROOT, TEST_DATA_DIRECTORY

from kod_proposals.cli.main import kod
from kod_proposals.parameters import RecogniserParameters
from kod_proposals.presets import load_parameters

INTERFACE_DIRECTORY = TEST_DATA_DIRECTORY / "release-0.1.0/interface"

# The methods, properties and fields of each class.
CLASS_MEMBERS = {
    "pipeline:Pipeline": "run update reset __enter__ __exit__",
    "io.recording:Shot": "image stamp sensing",
    "geometry:Sensing": "frame_id lens depth pose camera",
    "errors:InputError": "args",
    "running:Job": "run",
    "consolidator:Consolidator": "update answer ranking fetch finish close reset",
    "inventory.inventory:Inventory": (
        "ranking catalogue listed fetch views sightings answers events runs where changes paths take_query put_off "
        "answer open_queries merge split hide reopen forget clean close"
    ),
    "inventory.records:Answer": "name confidence",
    "proposing.proposer:Proposer": "update reset",
    "proposing.proposals:Proposals": "boxes scores masks embeddings",
    "sensing.frames:Framer": "update reset",
    "sensing.frames:Frame": "small",
    "tracking.tracker:Tracker": "accept seed update reset",
    "tracking.tracks:Tracks": "ids boxes masks features",
    "scoring.scorer:Scorer": "update reset",
    "scoring.scorer:Verdicts": "scores ended",
    "privacy.detector:PersonDetector": "mask",
}
# The leading parameters that the manual shows for each callable. It names none for some.
CALLABLE_PARAMETERS = {
    "presets:load_parameters": "",
    "io.inputs:open_input": "",
    "masks:to_region": "",
    "io.recording:Shot": "image stamp",
    "running:Job": "source output parameters",
    "batch:run_jobs": "jobs workers",
    "inventory.records:Answer": "name confidence",
    "proposing.proposer:Proposer.update": "self image",
    "sensing.frames:Framer": "key_interval",
    "sensing.frames:Framer.update": "self image stamp",
    "tracking.tracker:Tracker.accept": "self number proposals",
    "tracking.tracker:Tracker.update": "self frame",
    "scoring.scorer:Scorer.update": "self tracks time",
    "consolidator:Consolidator.update": "self frame tracks scores camera_motion",
}
CALIBRATION_KEYS = "same_track unrelated look_alike same_object twins ranker"
FEATURE_NAMES = (
    "width height aspect colour_contrast region_symmetry colour_symmetry convexity colour_bins confidence "
    "backward_confidence backward_overlap objectness support"
)


def resolve_public_name(name):
    return resolve_name(f"kod_proposals.{name}")


def read_interface(name):
    return json.loads((INTERFACE_DIRECTORY / name).read_text())


def get_member_names(cls):
    return {*dir(cls), *getattr(cls, "__dataclass_fields__", ())}


@pytest.mark.parametrize("class_name", CLASS_MEMBERS)
def test_a_class_has_its_released_members(class_name):
    assert get_member_names(resolve_public_name(class_name)) >= set(CLASS_MEMBERS[class_name].split())


@pytest.mark.parametrize("callable_name", CALLABLE_PARAMETERS)
def test_a_callable_has_its_released_parameters(callable_name):
    expected_names = CALLABLE_PARAMETERS[callable_name].split()
    actual_names = list(inspect.signature(resolve_public_name(callable_name)).parameters)
    assert actual_names[: len(expected_names)] == expected_names


def test_a_pipeline_has_its_released_instance_attributes():
    with resolve_public_name("pipeline:Pipeline")(load_parameters("default")) as pipeline:
        assert isinstance(attrgetter("consolidator")(pipeline), resolve_public_name("consolidator:Consolidator"))
        inventory = attrgetter("consolidator.inventory")(pipeline)
        assert isinstance(inventory, resolve_public_name("inventory.inventory:Inventory"))
        assert hasattr(pipeline.consolidator, "visible")


def test_the_track_features_keep_their_names_and_order():
    assert list(resolve_public_name("tracking.tracks:FEATURES")) == FEATURE_NAMES.split()


def test_the_calibration_keeps_its_metadata_keys():
    calibration = resolve_public_name("networks.model:ModelInfo")().thresholds
    assert get_member_names(type(calibration)) >= set(CALIBRATION_KEYS.split())


@pytest.mark.parametrize(("command_name", "expected_value_counts"), read_interface("options.json").items())
def test_a_command_has_its_released_options(command_name, expected_value_counts):
    command = kod
    for word in command_name.split():
        command = command.get_command(click.Context(command), word)
    options = [parameter for parameter in command.params if isinstance(parameter, click.Option)]
    value_counts = {
        name: 0 if option.is_flag else option.nargs
        for option in options
        for name in option.opts + option.secondary_opts
    }
    assert value_counts.items() >= expected_value_counts.items()


@pytest.mark.parametrize("stage_name", ["proposer", "tracker", "scorer", "consolidator", "recogniser"])
def test_a_stage_accepts_its_released_parameters_and_choices(stage_name):
    released_values = {
        full_name.removeprefix(f"{stage_name}."): values
        for full_name, values in read_interface("parameters.json").items()
        if full_name.startswith(f"{stage_name}.")
    }
    assert released_values
    for name, values in released_values.items():
        for value in values:
            if stage_name == "recogniser":
                section = RecogniserParameters(**{name: value})
            else:
                section = getattr(load_parameters("default", [f"{stage_name}.{name}={value}"]), stage_name)
            assert getattr(section, name) == value, name


@pytest.mark.parametrize("preset_name", ["default", "thorough", "paper"])
def test_a_released_preset_loads(preset_name):
    assert load_parameters(preset_name).tracker.max_tracks > 0


@pytest.mark.parametrize(("file_name", "expected_sections"), read_interface("ros-types.json").items())
def test_a_ros_type_has_its_released_fields_and_constants(file_name, expected_sections):
    sections = re.split(r"(?m)^---$", (REPOSITORY_ROOT / file_name).read_text())
    for section, expected_declarations in zip(sections, expected_sections, strict=True):
        declarations = {" ".join(line.partition("#")[0].split()) for line in section.splitlines()}
        assert declarations >= set(expected_declarations)
