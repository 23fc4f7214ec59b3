"""Completes examples with the downloaded models, and keeps the results so that an interrupted run can resume."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
from torch import Tensor
from tqdm import tqdm

from kod_proposals.core.staging import create_staging_directory
from kod_proposals.presets import load_parameters
from kod_proposals.proposing.proposer import Proposer
from kod_proposals.training.examples import Example
from kod_proposals.training.pseudo_labels.ensemble import PseudoLabelEnsemble
from kod_proposals.training.pseudo_labels.owl_vit import OwlVit, ScoredBoxes
from kod_proposals.training.pseudo_labels.sam import Sam

CACHED_FIELDS = ("regions", "boxes", "trust", "is_person", "people")


class LabelCache:
    """Holds one file of labels per example in `directory`, and no pixels. The models load when they are needed."""

    def __init__(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self._directory = directory

    def complete_examples(self, examples: list[Example]) -> list[Example]:
        """Return the examples with the objects, masks and faces that their labels lack."""
        return [self._complete_example(example) for example in tqdm(examples, "Labelling", unit="image", disable=None)]

    @cached_property
    def _ensemble(self) -> PseudoLabelEnsemble:
        proposer = Proposer(load_parameters("thorough").proposer)

        def propose(images: Tensor) -> list[ScoredBoxes]:
            all_proposals = map(proposer.update, images.permute(0, 2, 3, 1).byte().cpu().numpy())
            return [ScoredBoxes(proposals.boxes, proposals.scores) for proposals in all_proposals]

        return PseudoLabelEnsemble(OwlVit.download(), Sam.download(), propose)

    def _complete_example(self, example: Example) -> Example:
        path = self._directory / f"{example.compute_digest()}.npz"
        if not path.exists():
            fields = vars(self._ensemble.complete_examples([example])[0])
            arrays = {name: fields[name] for name in CACHED_FIELDS if fields[name] is not None}
            with create_staging_directory(self._directory) as staging_directory:
                np.savez_compressed(staging_directory / path.name, **arrays)
                (staging_directory / path.name).replace(path)
        with np.load(path) as cached_arrays:
            return replace(example, **cached_arrays)
