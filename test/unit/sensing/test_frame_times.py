"""A `Framer` converts input stamps to a monotonic time."""

import numpy as np
import pytest

from kod_proposals.sensing.frames import Framer


@pytest.mark.parametrize("stamps", [[0] * 5, [5, 5, 6, 4, 7], [900, 901, 0, 1, 2], [0, 1, 10**9, 10**9 + 1, 3]])
def test_time_advances_in_small_steps_when_stamps_repeat_or_jump(demo_frames, stamps):
    framer = Framer(0.1)
    intervals_s = np.diff([framer.update(demo_frames[0].image, stamp * 10**8).time_s for stamp in stamps])
    assert ((intervals_s > 0) & (intervals_s < 0.5)).all()


@pytest.mark.parametrize(
    ("first_stamp", "units_per_second"), [(0.0, 1.0), (1.7e9, 1.0), (0.0, 1e9), (1.7e18, 1e9), (5, 10**9)]
)
def test_stamps_may_be_seconds_or_nanoseconds(demo_frames, first_stamp, units_per_second):
    framer = Framer(0.1)
    frames = [framer.update(demo_frames[0].image, first_stamp + time_s * units_per_second) for time_s in (0, 2, 4)]
    assert [frame.time_s for frame in frames] == [0, 2, 4]
    assert frames[2].stamp_ns == round((first_stamp + 4 * units_per_second) * (10**9 // units_per_second))
