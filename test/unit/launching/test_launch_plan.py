"""The processes that the launch files start. launch_ros cannot be installed from a registry, so this tests the plan."""

import ast
import json
import subprocess
import sys
from pathlib import Path

import pytest
from helpers.paths import REPOSITORY_ROOT

from kod_proposals.errors import InputError
from kod_proposals.launching import plan
from kod_proposals.launching.names import derive_camera_names
from kod_proposals.launching.plan import plan_camera_launch, plan_replay_launch


def make_launch_arguments(launch_file_name, **overrides):
    """Return the defaults of the launch file's arguments, parsed from its source, with `overrides` applied."""
    defaults = {}
    for path in (REPOSITORY_ROOT / "launch" / launch_file_name, REPOSITORY_ROOT / "kod_proposals/launching/actions.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Call) and ast.unparse(node.func) == "declare_argument":
                name, default = node.args[:2]
                defaults[name.value] = eval(ast.unparse(default), vars(plan))
    assert overrides.keys() <= defaults.keys()
    return defaults | overrides


def parse_ros_arguments(ros_arguments):
    """Return the parameters and remappings in one dictionary."""
    values = {}
    for flag, assignment in zip(ros_arguments[::2], ros_arguments[1::2], strict=True):
        name, value = assignment.split(":=")
        values[name] = json.loads(value) if flag == "-p" else value
    return values


def plan_nodes(**overrides):
    """Return the parameters and remappings of each node of camera.launch.py, by its full name."""
    return {
        f"{process.namespace}/{process.executable}": parse_ros_arguments(process.ros_arguments)
        for process in plan_camera_launch(make_launch_arguments("camera.launch.py", **overrides))
    }


@pytest.mark.parametrize(
    "arguments",
    [
        {"image": "/camera/image_raw/compressed"},
        {"image": "/camera/image_raw", "transport": "compressed"},
        {"image": "/camera/image_raw/compressed", "transport": "compressed"},
    ],
)
def test_compressed_topic_uses_the_camera_info_of_its_base_topic(arguments):
    nodes = plan_nodes(**arguments)
    assert nodes["kod/tracker"]["image"] == "/camera/image_raw/compressed"
    assert nodes["kod/consolidator"]["camera_info"] == "/camera/camera_info"


@pytest.mark.parametrize("key", ["consolidator", "/consolidator", "/**/consolidator", "/kod/consolidator", "/**"])
def test_preset_in_the_home_directory_applies_with_any_node_key(key, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "custom.yaml").write_text(f"{key}:\n  ros__parameters:\n    query_score: 0.5\n")
    assert plan_nodes(preset="~/custom.yaml")["kod/consolidator"]["query_score"] == 0.5


def test_two_cameras_get_their_own_nodes_and_parameters_and_one_consolidator(tmp_path):
    (tmp_path / "two.yaml").write_text("/**/left/tracker:\n  ros__parameters:\n    ignore_mask: arm.png\n")
    image_topics = "/head/left/image_raw, /head/right/image_raw"
    nodes = plan_nodes(image=image_topics, depth=",/head/right/depth", preset=str(tmp_path / "two.yaml"), store="1.0")
    assert len(nodes) == 7
    assert nodes["kod/left/tracker"]["ignore_mask"] == "arm.png"
    assert nodes["kod/right/tracker"] == {
        "use_sim_time": False,
        "image": "/head/right/image_raw",
        "camera_info": "/head/right/camera_info",
    }
    assert nodes["kod/consolidator"] == {
        "store": "1.0",
        "cameras": "left,right",
        "use_sim_time": False,
        "left/camera_info": "/head/left/camera_info",
        "right/camera_info": "/head/right/camera_info",
        "right/depth": "/head/right/depth",
    }


def test_cameras_are_numbered_if_their_topics_give_no_valid_names():
    assert derive_camera_names(["/a/1/image", "/a/2/image"]) == ["camera1", "camera2"]


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ({"preset": "nowhere.yaml"}, "neither a file"),
        ({"preset": str(REPOSITORY_ROOT / "package.xml")}, "package.xml is not"),
        ({"nodes": "tracker,scoring"}, "no node 'scoring'"),
        ({"image": "/a,/b", "depth": "/d"}, "depth needs one value for each"),
        ({"image": "/a,/b", "cameras": "x,x"}, "different names"),
        ({"recogniser_url": "http://localhost"}, "recogniser_url requires recogniser:="),
        ({"rviz": "yes please"}, "true or false"),
    ],
)
def test_invalid_argument_is_rejected_before_any_process_starts(arguments, expected_message):
    with pytest.raises(InputError, match=expected_message):
        plan_nodes(**arguments)


def test_no_recogniser_starts_by_default():
    assert "kod/recogniser" not in plan_nodes()


def test_recogniser_receives_its_launch_arguments():
    url = "http://localhost:11434/v1"
    nodes = plan_nodes(nodes="none", recogniser="openai", recogniser_url=url, recogniser_model="7")
    assert nodes == {"kod/recogniser": {"method": "openai", "url": url, "model": "7"}}


def test_replay_receives_every_launch_argument():
    arguments = make_launch_arguments("replay.launch.py", bag="~/a bag", topic="/a,/b", store="s", rviz="true")
    replay, rviz = plan_replay_launch(arguments)
    assert {"~/a bag", "--output=out", "--topic=/a", "--topic=/b", "--store=s", "--clock"} <= set(replay.arguments)
    assert Path(rviz.arguments[1]).is_file()


def test_plan_imports_without_numpy_and_click():
    script = "import sys; sys.modules['numpy'] = sys.modules['click'] = None; import kod_proposals.launching.plan"
    subprocess.run([sys.executable, "-c", script], check=True, cwd=REPOSITORY_ROOT)
