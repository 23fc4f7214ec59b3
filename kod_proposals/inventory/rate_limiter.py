"""The budget that spaces out the queries."""

from collections import deque
from collections.abc import Iterable


class RateLimiter:
    """At most `per_minute` queries in any minute. Only a quarter of them go at once, so later finds get their turn."""

    def __init__(self, earlier: Iterable[float] = ()) -> None:
        self._times = deque(earlier)

    def try_acquire(self, time: float, per_minute: int) -> bool:
        while self._times and self._times[0] <= time - 60:
            self._times.popleft()
        if not per_minute:
            return True
        burst = max(1, per_minute // 4)
        recent = len(self._times) >= burst and self._times[-burst] > time - 60 * burst / per_minute
        if recent or len(self._times) >= per_minute:
            return False
        self._times.append(time)
        return True
