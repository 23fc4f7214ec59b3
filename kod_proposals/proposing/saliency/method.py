"""Horbert et al.'s proposals: each salient blob selects the superpixels that it covers."""

import cv2
import numpy as np

from kod_proposals.core.array_types import BgrImage, FloatArray, Indices, IntArray
from kod_proposals.core.images import compute_box_scale, halve_image
from kod_proposals.parameters import ProposerParameters
from kod_proposals.proposing.proposals import ProposalMethod, Proposals
from kod_proposals.proposing.saliency.centre_surround import OCTAVE_COUNT, compute_octave_maps, sum_octave_maps
from kod_proposals.proposing.saliency.region_growing import (
    Memberships,
    compute_superpixel_extents,
    grow_salient_regions,
    rasterise_region_masks,
    select_distinct_regions,
)
from kod_proposals.proposing.saliency.superpixels import LabelImage, segment_superpixels

GROWTH_THRESHOLD_FRACTIONS = np.array([0.6, 0.7])  # Of the seed's saliency. Each seed grows one blob for each.
MIN_PEAK_GREY_LEVELS = 2.0  # Weaker peaks are the sensor noise on a uniform surface.
HALF_SCORE_SALIENCY = 20.0  # The saliency that scores 0.5.
MIN_PROPOSAL_SIDE_PX = 10
# Averaging 4x4 pixels leaves a quarter of the standard deviation of noise, and nearly all of a scene's.
MAX_NOISE_DEVIATION_RATIO = 0.35
# In pixels of half the working resolution.
SUPERPIXEL_BLUR_SIGMA_PX = 0.5
MIN_SUPERPIXEL_AREA_PX = 40


class SaliencyProposalMethod(ProposalMethod):
    """Proposes regions from centre-surround saliency and superpixels. It needs no model."""

    def __init__(self, parameters: ProposerParameters) -> None:
        self._parameters = parameters

    def propose(self, image: BgrImage) -> Proposals:
        """Return the proposals for `image`, in its pixels."""
        half_image = halve_image(image).astype(np.float32)
        if _is_noise(half_image):
            return Proposals.from_boxes()
        blurred = cv2.GaussianBlur(half_image, (0, 0), SUPERPIXEL_BLUR_SIGMA_PX)
        labels, label_count = segment_superpixels(blurred, self._parameters.superpixel_scale, MIN_SUPERPIXEL_AREA_PX)
        superpixel_areas = np.bincount(labels.ravel())
        memberships, saliencies = self._grow_regions(half_image, labels, superpixel_areas)

        scale = compute_box_scale(half_image, image)
        selected, boxes = select_distinct_regions(
            memberships,
            np.argsort(-saliencies, kind="stable"),
            superpixel_areas,
            compute_superpixel_extents(labels, label_count),
            MIN_PROPOSAL_SIDE_PX / scale[0],
            self._parameters.count,
        )
        scores = saliencies[selected] / (saliencies[selected] + HALF_SCORE_SALIENCY)
        masks = rasterise_region_masks(memberships[selected], boxes, labels)
        return Proposals.from_boxes(boxes * scale, scores, masks)

    def compute_saliency(self, image: BgrImage) -> FloatArray:
        """Return a saliency map from 0 to 1, at a quarter of the width and height of `image`."""
        saliency = sum_octave_maps(self._compute_octave_maps(halve_image(image).astype(np.float32)))
        return saliency / (saliency + OCTAVE_COUNT * HALF_SCORE_SALIENCY)

    def _grow_regions(
        self, half_image: FloatArray, labels: LabelImage, superpixel_areas: IntArray
    ) -> tuple[Memberships, FloatArray]:
        """Return the superpixels and the mean saliency of the regions around the peaks of all saliency maps."""
        saliency_maps = self._compute_octave_maps(half_image)
        if not self._parameters.split_octaves:
            saliency_maps = [sum_octave_maps(saliency_maps)]
        memberships = []
        saliencies = []
        for saliency_map in saliency_maps:
            seeds = _find_peaks(saliency_map, 2 * self._parameters.count)
            map_memberships, map_saliencies = grow_salient_regions(
                saliency_map, seeds, GROWTH_THRESHOLD_FRACTIONS, labels, superpixel_areas
            )
            memberships.append(map_memberships)
            saliencies.append(map_saliencies)
        return np.concatenate(memberships), np.concatenate(saliencies)

    def _compute_octave_maps(self, half_image: FloatArray) -> list[FloatArray]:
        # The square root raises the contrast of objects in shadow.
        gamma_corrected = np.sqrt(halve_image(half_image) + 4) * 16
        return compute_octave_maps(gamma_corrected, self._parameters.centre_sigma, self._parameters.surround_sigma)


def _is_noise(image: FloatArray) -> bool:
    _, deviations = cv2.meanStdDev(image)
    _, averaged_deviations = cv2.meanStdDev(halve_image(halve_image(image)))
    return bool(averaged_deviations.max() < MAX_NOISE_DEVIATION_RATIO * deviations.max())


def _find_peaks(saliency: FloatArray, max_count: int) -> Indices:
    """Return the flat indices of the strongest local maxima, strongest first."""
    is_local_maximum = saliency == cv2.dilate(saliency, np.ones((3, 3)))
    peaks = np.flatnonzero(is_local_maximum & (saliency >= MIN_PEAK_GREY_LEVELS))
    return peaks[np.argsort(-saliency.ravel()[peaks], kind="stable")[:max_count]]
