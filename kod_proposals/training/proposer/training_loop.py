"""Trains a network for a number of steps, with checkpoints, on a GPU or on the CPU."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import torch
from tqdm import trange

from kod_proposals.core.staging import create_staging_directory
from kod_proposals.training.device import get_device
from kod_proposals.training.examples import Example
from kod_proposals.training.proposer.architecture import ProposerNetwork
from kod_proposals.training.proposer.augmentation import sample_batch
from kod_proposals.training.proposer.dataset import Dataset, build_dataset
from kod_proposals.training.proposer.fusion_network import FusionNetwork
from kod_proposals.training.proposer.output_directory import OutputDirectory
from kod_proposals.training.proposer.trainer import DecoderTrainer, NetworkTrainer, Trainer
from kod_proposals.training.proposer.weights import compute_weights_digest

BATCH_SIZES = {"cuda": 64, "cpu": 6}  # By device type.
VIEW_SIZES_PX = {"cuda": 448, "cpu": 384}
CHECKPOINT_INTERVAL_STEPS = 100
MIN_PERSON_IMAGE_COUNT = 1000  # With fewer images of labelled people, no person detector is exported.


def fine_tune_network(
    network: ProposerNetwork | FusionNetwork, examples: list[Example], output: OutputDirectory, steps: int
) -> None:
    """Train the decoder alone, and write the network. Its embeddings stay as they are."""
    checkpoint_path = output.get_checkpoint_path(_compute_training_digest([network], examples, steps))
    run_steps(DecoderTrainer(network), build_dataset(examples), steps, checkpoint_path)
    output.write_network(network, examples)


def train_new_network(
    network: ProposerNetwork,
    examples: list[Example],
    output: OutputDirectory,
    steps: int,
    teacher: ProposerNetwork | None,
) -> None:
    """Train all layers on the labels, and also on the outputs of `teacher` if there is one, and write the network."""
    initial_networks = [network] if teacher is None else [network, teacher]
    checkpoint_path = output.get_checkpoint_path(_compute_training_digest(initial_networks, examples, steps))
    run_steps(NetworkTrainer(network, teacher), build_dataset(examples), steps, checkpoint_path)
    network.embedding_name = compute_weights_digest(network)
    person_image_count = sum(example.people is not None and bool(example.people.any()) for example in examples)
    output.write_network(network, examples, with_person_detector=person_image_count >= MIN_PERSON_IMAGE_COUNT)


def run_steps(trainer: Trainer, dataset: Dataset, steps: int, checkpoint_path: Path) -> None:
    """Train up to step `steps`, resuming from `checkpoint_path` if it exists. A step's batch depends on its number."""
    first_step = 0
    if checkpoint_path.exists():
        first_step, state = torch.load(checkpoint_path, get_device(), weights_only=True)
        trainer.load_state_dict(state)
    device_type = get_device().type
    for step in trange(first_step, steps, initial=first_step, total=steps, desc="Training", unit="step", disable=None):
        torch.manual_seed(step)
        trainer.step(sample_batch(dataset, BATCH_SIZES[device_type], VIEW_SIZES_PX[device_type]), (step + 0.5) / steps)
        if (step + 1) % CHECKPOINT_INTERVAL_STEPS == 0:
            with create_staging_directory(checkpoint_path.parent) as staging_directory:
                torch.save((step + 1, trainer.state_dict()), staging_directory / checkpoint_path.name)
                (staging_directory / checkpoint_path.name).replace(checkpoint_path)


def _compute_training_digest(networks: Sequence[torch.nn.Module], examples: list[Example], steps: int) -> str:
    digests = [*map(compute_weights_digest, networks), *(example.compute_digest() for example in examples)]
    return hashlib.sha256(f"{digests} {steps}".encode()).hexdigest()[:16]
