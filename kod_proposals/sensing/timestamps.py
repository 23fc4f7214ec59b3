"""Converts stamps to integer nanoseconds. Callers may pass float seconds, as Python's clocks return them."""

import math
from numbers import Integral

from kod_proposals.errors import InputError

NS_PER_SECOND = 10**9
MAX_STAMP_S = 2**63 / NS_PER_SECOND  # The range of int64 nanoseconds.
# No camera takes two frames within this many nanoseconds, and few wait as many seconds.
UNIT_INTERVAL_THRESHOLD = 1000


class StampNormaliser:
    """Normalises one camera's stamps. Floats are seconds, unless their first interval shows them to be nanoseconds."""

    def __init__(self) -> None:
        self._first_stamp: float | None = None
        self._is_in_seconds: bool | None = None  # None until two float stamps have differed.

    def to_nanoseconds(self, stamp: float) -> int:
        """Convert the next `stamp`. An integer is in nanoseconds already."""
        if isinstance(stamp, Integral):
            return int(stamp)
        if not math.isfinite(stamp):
            raise InputError(f"stamp must be a finite number, not {stamp}")
        if self._first_stamp is None:
            self._first_stamp = stamp
        elif self._is_in_seconds is None and stamp != self._first_stamp:
            self._is_in_seconds = bool(abs(stamp - self._first_stamp) < UNIT_INTERVAL_THRESHOLD)
        if self._is_in_seconds is False or abs(stamp) >= MAX_STAMP_S:
            return round(stamp)
        return round(stamp * NS_PER_SECOND)
