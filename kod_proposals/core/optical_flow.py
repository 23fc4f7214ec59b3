"""Dense optical flow that tolerates a large global shift."""

import cv2
import numpy as np

from kod_proposals.core.array_types import FloatArray, FlowField, GreyImage

MIN_CORRELATION_RESPONSE = 0.1  # A weaker peak of the phase correlation is ignored.
SHIFT_DOWNSCALE_FACTOR = 4  # The global shift is estimated on images that are this many times smaller.
DIS_PATCH_STRIDE_PX = 2


def estimate_global_shift(first: GreyImage, second: GreyImage) -> FloatArray:
    """Return the shift (x, y) in pixels from `first` to `second` by phase correlation, or zeros if no peak is clear."""
    window = cv2.createHanningWindow(first.shape[::-1], cv2.CV_32F)
    shift, response = cv2.phaseCorrelate(first * window, second * window)
    return np.array(shift) * (response > MIN_CORRELATION_RESPONSE)


class DenseOpticalFlow:
    """OpenCV's DIS flow, after compensating for the global shift. DIS alone fails on a fast camera rotation."""

    def __init__(self) -> None:
        self._dis = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
        self._dis.setPatchStride(DIS_PATCH_STRIDE_PX)

    def compute_flow(self, first: GreyImage, second: GreyImage) -> FlowField:
        """Return the displacement of each pixel of `first` to its position in `second`."""
        coarse_shift = estimate_global_shift(_downscale_image(first), _downscale_image(second))
        shift_x, shift_y = np.rint(SHIFT_DOWNSCALE_FACTOR * coarse_shift).tolist()
        inverse_shift = np.array([[1.0, 0, -shift_x], [0, 1, -shift_y]])
        aligned_second = cv2.warpAffine(
            second, inverse_shift, second.shape[::-1], flags=cv2.INTER_NEAREST, borderMode=cv2.BORDER_REPLICATE
        )
        flow = self._dis.calc(first, aligned_second, None)
        flow.view(np.complex64)[:] += complex(shift_x, shift_y)
        return flow


def _downscale_image(image: GreyImage) -> GreyImage:
    scale = 1 / SHIFT_DOWNSCALE_FACTOR
    return cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
