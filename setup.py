"""Serves pip only; colcon builds with CMakeLists.txt."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["kod_proposals*"]), "kod_proposals.config"],
    package_dir={"kod_proposals": "kod_proposals", "kod_proposals.config": "config"},
)
