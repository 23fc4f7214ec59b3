"""The limit on queries per minute."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from kod_proposals.inventory.rate_limiter import RateLimiter


@given(st.lists(st.floats(0, 5), max_size=200), st.integers(1, 30))
def test_no_minute_exceeds_the_limit(intervals_s, limit):
    limiter = RateLimiter()
    granted_times_s = np.array([time_s for time_s in np.cumsum(intervals_s) if limiter.try_acquire(time_s, limit)])
    assert bool(len(granted_times_s)) == bool(intervals_s)
    assert (granted_times_s[limit:] - granted_times_s[:-limit] >= 60 - 1e-9).all()
