"""The directory that a training writes: a checkpoint while it runs, and then the network's files."""

from pathlib import Path

import numpy as np
import onnx

from kod_proposals.core.array_types import BgrImage
from kod_proposals.core.staging import create_staging_directory
from kod_proposals.errors import InputError
from kod_proposals.training.examples import Example
from kod_proposals.training.proposer.architecture import ProposerNetwork
from kod_proposals.training.proposer.fusion_export import export_fusion_network
from kod_proposals.training.proposer.fusion_network import FusionNetwork
from kod_proposals.training.proposer.onnx_export import export_network
from kod_proposals.training.proposer.weights import save_network

WEIGHTS_NAME = "proposer.npz"
NETWORK_NAME = "proposer.onnx"
PERSON_DETECTOR_NAME = "people.onnx"
CHECKPOINT_PATTERN = "kod-checkpoint-*.pt"
CALIBRATION_IMAGE_COUNT = 48


class OutputDirectory:
    """Creates `path`, and rejects one that already holds a network. No network file is ever replaced."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._check_unused()
        path.mkdir(parents=True, exist_ok=True)

    def get_checkpoint_path(self, training_digest: str) -> Path:
        """Return the checkpoint of the training with this digest. Those of other trainings stay until it finishes."""
        return self.path / CHECKPOINT_PATTERN.replace("*", training_digest)

    def write_network(
        self, network: ProposerNetwork | FusionNetwork, examples: list[Example], with_person_detector: bool = False
    ) -> None:
        """Write the weights and the ONNX files, calibrated on some of the `examples`, and delete the checkpoints."""
        images = select_calibration_images(examples)
        with create_staging_directory(self.path) as staging_directory:
            save_network(network, staging_directory / WEIGHTS_NAME)
            if isinstance(network, FusionNetwork):
                onnx.save(export_fusion_network(network, images), staging_directory / NETWORK_NAME)
            else:
                onnx.save(export_network(network, images), staging_directory / NETWORK_NAME)
                if with_person_detector:
                    onnx.save(export_network(network, images, ["people"]), staging_directory / PERSON_DETECTOR_NAME)
            self._check_unused()
            for name in (WEIGHTS_NAME, PERSON_DETECTOR_NAME, NETWORK_NAME):
                if (staging_directory / name).exists():
                    (staging_directory / name).replace(self.path / name)
        for checkpoint_path in self.path.glob(CHECKPOINT_PATTERN):
            checkpoint_path.unlink()

    def _check_unused(self) -> None:
        for name in (WEIGHTS_NAME, NETWORK_NAME, PERSON_DETECTOR_NAME):
            if (self.path / name).exists():
                raise InputError(f"this would overwrite {self.path / name}; choose another output directory")


def select_calibration_images(examples: list[Example]) -> list[BgrImage]:
    """Return a seeded sample of the images, which sets the ranges of the 8-bit activations."""
    indices = np.random.default_rng(0).permutation(len(examples))[:CALIBRATION_IMAGE_COUNT]
    return [examples[index].image for index in indices]
