"""How well what a camera sees fits where candidates are known to be."""

import numpy as np

from kod_proposals.core.array_types import Array
from kod_proposals.inventory.mapping.position_estimation import PositionEstimates
from kod_proposals.observation.measurements import BearingRangeMeasurements

POSE_ERROR = 0.02  # Radians.
ACROSS, ALONG = 0.45, 0.8  # How far a sight strays from its object's position, as a share of its diameter.
GATE_SQUARED_RESIDUAL = 9.0  # The misfit in place from which a sight is of something else.
SIZE_RATIO = 0.45  # Likewise, of the logarithm of its size.


def compute_squared_residuals(sights: BearingRangeMeasurements, known: PositionEstimates) -> tuple[Array, Array]:
    """For each sight and each candidate: the squared errors in place and in size, in units of what is usual."""
    offsets = known.positions - sights.origins[0]
    along = sights.directions @ offsets.T
    across = np.sqrt(((offsets**2).sum(1) - along**2).clip(0))
    along, diameters = along.clip(1e-3), known.diameters
    sideways = across / (ACROSS * diameters + POSE_ERROR * along)
    ahead = np.nan_to_num(sights.ranges[:, None] - along) / (ALONG * diameters + 0.7 * known.errors)
    seen = np.cbrt(sights.extents.prod(1))[:, None] * along
    return sideways**2 + ahead**2, (np.log(seen / diameters) / SIZE_RATIO) ** 2
