"""The input of the stages: frames with a number, a monotonic time and a copy at the working resolution."""

import math
from dataclasses import dataclass
from functools import cached_property

import cv2

from kod_proposals.core.array_types import BgrImage, GreyImage
from kod_proposals.core.images import make_thumbnail, resize_to_working_resolution
from kod_proposals.geometry import Sensing
from kod_proposals.sensing.static_scene import StaticSceneDetector
from kod_proposals.sensing.timestamps import NS_PER_SECOND, StampNormaliser

NOMINAL_FRAME_INTERVAL_S = 1 / 30
MIN_FRAME_INTERVAL_S = 1e-3
MAX_FRAME_INTERVAL_S = 10.0
IDLE_KEY_INTERVAL_S = 2.0  # Once the scene has been static for this long, it is also the key frame interval.


@dataclass(frozen=True)
class FrameTime:
    """A frame's position in its camera's sequence."""

    number: int
    stamp_ns: int  # The input's stamp, which may repeat or decrease.
    time_s: float  # Since the first frame. Strictly increasing.


@dataclass(frozen=True)
class Frame(FrameTime):
    """An image with its time and its sensor data."""

    image: BgrImage
    small: BgrImage  # The image at the working resolution.
    is_key_frame: bool  # Proposals and crops are made on key frames only.
    sensing: Sensing = Sensing()
    is_static: bool = False  # The scene is unchanged since the last frame that was not static.

    @cached_property
    def grey_thumbnail(self) -> GreyImage:
        """The thumbnail of `small`, in grey."""
        return make_thumbnail(cv2.cvtColor(self.small, cv2.COLOR_BGR2GRAY))


class Framer:
    """Converts one camera's images to frames, with a key frame every `key_interval` seconds while the scene changes."""

    def __init__(self, key_interval: float) -> None:
        self.key_interval = key_interval
        self.reset()

    def reset(self) -> None:
        """Start a new sequence."""
        self._stamp_normaliser = StampNormaliser()
        self._static_scene_detector = StaticSceneDetector()
        self._number = -1
        self._time_s = 0.0
        self._frame_interval_s = NOMINAL_FRAME_INTERVAL_S
        self._last_key_time_s = -math.inf
        self._last_change_time_s = 0.0
        self._last_clocks_ns: tuple[int, int] | None = None  # The previous frame's stamp and arrival time.

    def update(
        self, image: BgrImage, stamp: int, arrival: int = 0, number: int | None = None, sensing: Sensing | None = None
    ) -> Frame:
        """Return the frame for the next image. The parameters are the fields of a `Shot`."""
        small = resize_to_working_resolution(image)
        stamp_ns = self._stamp_normaliser.to_nanoseconds(stamp)
        self._advance_time(stamp_ns, arrival)
        self._number = self._number + 1 if number is None else number
        is_static = self._static_scene_detector.update(make_thumbnail(small))
        if not is_static:
            self._last_change_time_s = self._time_s
        is_key_frame = self._is_key_frame_due()
        if is_key_frame:
            self._last_key_time_s = self._time_s
        return Frame(self._number, stamp_ns, self._time_s, image, small, is_key_frame, sensing or Sensing(), is_static)

    def _advance_time(self, stamp_ns: int, arrival_ns: int) -> None:
        """Advance by the first plausible interval: that of the stamps, of the arrival times, or the previous one."""
        clocks_ns = (stamp_ns, arrival_ns)
        if self._last_clocks_ns is not None:
            for current_ns, previous_ns in zip(clocks_ns, self._last_clocks_ns, strict=True):
                interval_s = (current_ns - previous_ns) / NS_PER_SECOND
                if MIN_FRAME_INTERVAL_S < interval_s < MAX_FRAME_INTERVAL_S:
                    self._frame_interval_s = interval_s
                    break
            self._time_s += self._frame_interval_s
        self._last_clocks_ns = clocks_ns

    def _is_key_frame_due(self) -> bool:
        is_idle = self.key_interval > 0 and self._time_s - self._last_change_time_s > IDLE_KEY_INTERVAL_S
        key_interval_s = max(self.key_interval, IDLE_KEY_INTERVAL_S if is_idle else 0.0)
        # Adding half a frame interval selects the frame that is nearest to the due time.
        return self._time_s - self._last_key_time_s + self._frame_interval_s / 2 > key_interval_s
