"""The installed package is complete, and a robot's requirements match it."""

import json
import os
import re
import shutil
import subprocess
import sys

from helpers.paths import REPOSITORY_ROOT

# Each data directory of the checkout, and its path inside the installed package.
DATA_DIRECTORIES = {
    "config": "config",
    "kod_proposals/models": "models",
    "kod_proposals/visualisation/templates": "visualisation/templates",
}


def list_file_names(directory):
    return {path.name for path in directory.iterdir()}


def install_package(build_directory, site_directory):
    """Install a copy of the checkout into `site_directory`, and delete the copy."""
    for name in ("kod_proposals", "config"):
        shutil.copytree(REPOSITORY_ROOT / name, build_directory / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.py", "setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(REPOSITORY_ROOT / name, build_directory)
    command = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site_directory, build_directory]
    subprocess.run(command, check=True)
    shutil.rmtree(build_directory)


def test_a_wheel_runs_outside_the_checkout_with_its_models_and_presets(demo_video, tmp_path):
    site_directory = tmp_path / "site"
    install_package(tmp_path / "source", site_directory)
    for source_name, installed_name in DATA_DIRECTORIES.items():
        expected_names = list_file_names(REPOSITORY_ROOT / source_name)
        assert list_file_names(site_directory / "kod_proposals" / installed_name) >= expected_names
    environment = os.environ | {"PYTHONPATH": str(site_directory)}
    for command in (["frames", demo_video, "-o", "frames", "--every", "99"], ["propose", "frames", "-o", "boxes.json"]):
        subprocess.run([site_directory / "bin/kod", *command], cwd=tmp_path, env=environment, check=True)
    assert len(json.loads((tmp_path / "boxes.json").read_text())) == 200


def test_a_robot_gets_every_requirement_but_opencv():
    command = [sys.executable, REPOSITORY_ROOT / "tools/robot_requirements.py", "openai"]
    requirements = subprocess.check_output(command, text=True)
    package_names = {re.match(r"[\w-]+", line)[0] for line in requirements.splitlines()}
    assert package_names >= {"numba", "av", "scipy", "openai", "coverage"}
    assert "opencv" not in requirements
