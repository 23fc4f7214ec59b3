"""A node's metrics for /diagnostics."""

import time
from collections import deque
from typing import NamedTuple

import numpy as np

WINDOW_S = 3.0  # Rates and latencies are computed over this interval.
MAX_WINDOW_FRAME_COUNT = 1000
MAX_PLAUSIBLE_LATENCY_S = 60.0  # An older stamp is from another clock.
MAX_IGNORED_DROPPED_COUNT = 3  # Per window.

# The estimation of dropped frames from stamps.
MIN_STAMP_INTERVAL_NS = 10**6
MAX_STAMP_INTERVAL_NS = 10**9
STAMP_INTERVAL_HISTORY_COUNT = 60
DROP_MARGIN_PERIODS = 0.6  # An interval counts as one dropped frame from 1.6 camera periods.


class _FrameSample(NamedTuple):
    time_s: float  # On the monotonic clock.
    latency_s: float
    dropped_count: int


class FrameStatistics:
    """Counts frames, and measures their rate, latency and losses over a sliding window."""

    def __init__(self) -> None:
        self.counts = {"frames": 0, "dropped": 0, "skipped": 0}
        self._samples: deque[_FrameSample] = deque(maxlen=MAX_WINDOW_FRAME_COUNT)
        self._stamp_intervals_ns: deque[int] = deque(maxlen=STAMP_INTERVAL_HISTORY_COUNT)
        self._last_frame_by_camera: dict[str, tuple[int, int]] = {}  # Epoch and frame number.
        self._last_stamp_ns: int | None = None

    def record_frame(self, latency_s: float, dropped_count: int) -> None:
        """Record a frame. `dropped_count` is the number of frames missing immediately before it."""
        self.counts["frames"] += 1
        self.counts["dropped"] += dropped_count
        self._samples.append(_FrameSample(time.monotonic(), latency_s, dropped_count))

    def count_dropped_by_number(self, epoch: int, frame_number: int, camera: str = "") -> int:
        """Return how many frame numbers were skipped since the previous call for `camera`, within one epoch."""
        last_epoch, last_frame_number = self._last_frame_by_camera.get(camera, (epoch, frame_number))
        self._last_frame_by_camera[camera] = (epoch, frame_number)
        return max(frame_number - last_frame_number - 1, 0) if epoch == last_epoch else 0

    def estimate_dropped_by_stamp(self, stamp_ns: int) -> int:
        """Estimate how many images were dropped since the previous call, because images have no sequence number.

        The camera's period is taken to be the 20th percentile of the recent intervals between stamps.
        """
        last_stamp_ns = self._last_stamp_ns
        self._last_stamp_ns = stamp_ns
        if last_stamp_ns is None:
            return 0
        interval_ns = stamp_ns - last_stamp_ns
        if not MIN_STAMP_INTERVAL_NS < interval_ns < MAX_STAMP_INTERVAL_NS:
            return 0
        self._stamp_intervals_ns.append(interval_ns)
        period_ns = sorted(self._stamp_intervals_ns)[len(self._stamp_intervals_ns) // 5]
        return max(int(interval_ns / period_ns - DROP_MARGIN_PERIODS), 0)

    def get_dropped_fraction(self) -> float:
        """Return the fraction of the window's frames that were dropped, or 0 if only a few were."""
        self._discard_old_samples()
        dropped_count = sum(sample.dropped_count for sample in self._samples)
        if dropped_count <= MAX_IGNORED_DROPPED_COUNT:
            return 0.0
        return dropped_count / (dropped_count + len(self._samples))

    def get_metrics(self) -> dict[str, object]:
        """Return the counts, the frame rate and the median latency, by their diagnostics keys."""
        self._discard_old_samples()
        latencies_s = [sample.latency_s for sample in self._samples if 0 <= sample.latency_s < MAX_PLAUSIBLE_LATENCY_S]
        latency_ms = f"{1000 * np.median(latencies_s):.0f}" if latencies_s else "unknown"
        return self.counts | {"rate_hz": f"{len(self._samples) / WINDOW_S:.1f}", "latency_ms": latency_ms}

    def _discard_old_samples(self) -> None:
        while self._samples and self._samples[0].time_s < time.monotonic() - WINDOW_S:
            self._samples.popleft()
