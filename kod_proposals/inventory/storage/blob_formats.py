"""The NumPy dtypes of the blobs in a store. They are part of its file format."""

import numpy as np

from kod_proposals.tracking.tracks import APPEARANCE_DIM

THUMBNAIL_SIDE_PX = 64
MAX_LANDMARK_COUNT = 64
# One kept view. Boxes are in frame widths. This is part of the store's format.
PLACE_DTYPE = np.dtype(
    [
        ("ids", "<i8", MAX_LANDMARK_COUNT),
        ("boxes", "<f4", (MAX_LANDMARK_COUNT, 4)),
        ("appearances", "i1", (MAX_LANDMARK_COUNT, APPEARANCE_DIM)),
        ("picture", "u1", (THUMBNAIL_SIDE_PX, THUMBNAIL_SIDE_PX)),
    ]
)
APPEARANCE_QUANTISATION_SCALE = np.float32(127)
TRACK_HISTORY_DTYPE = np.dtype([("frame", "<i8"), ("stamp", "<i8"), ("box", "<f4", 4), ("score", "<f4")])
