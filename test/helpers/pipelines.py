"""Builds pipelines for tests."""

from kod_proposals.pipeline import Pipeline
from kod_proposals.presets import load_parameters


def make_pipeline(*overrides, preset="default"):
    """Return a single-threaded pipeline. Each of `overrides` has the form "name=value"."""
    return Pipeline(load_parameters(preset, ["threads=1", *overrides]))
