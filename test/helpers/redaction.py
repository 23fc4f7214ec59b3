"""Measures the redaction of stored images."""

import numpy as np

from kod_proposals.observation.views import REDACTION_GREY_LEVEL


def compute_distance_from_grey(pixels):
    """Return, as (H, W), each BGR pixel's largest channel difference from the grey of redacted pixels."""
    return np.abs(pixels - float(REDACTION_GREY_LEVEL)).max(2, initial=0)
