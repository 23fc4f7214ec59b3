"""The optimisation step: of a whole network, or of its decoder alone."""

from abc import ABC, abstractmethod
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from kod_proposals.training.device import enable_mixed_precision, move_to_device
from kod_proposals.training.proposer.architecture import VARIANTS, ProposerNetwork
from kod_proposals.training.proposer.augmentation import Batch
from kod_proposals.training.proposer.fusion_network import FusionNetwork
from kod_proposals.training.proposer.losses import (
    LOSS_WEIGHTS,
    compute_cell_losses,
    compute_label_losses,
    compute_teacher_losses,
)
from kod_proposals.training.proposer.muon import Muon

LEARNING_RATE = 4e-3
BACKBONE_LEARNING_RATE = 1.5e-3
FINE_TUNING_LEARNING_RATE = 1e-3
# By depth. A truncated transformer has more to relearn than the complete one.
TRANSFORMER_LEARNING_RATES = {6: 3e-4, 12: 8e-5}
TRANSFORMER_LAYER_DECAY = 0.85
WEIGHT_DECAY = 0.05
WARM_UP_FRACTION = 0.03
DECAY_FRACTION = 0.75
MAX_GRADIENT_NORM = 10.0
# The transformer, and the layers that produce outputs.
ADAM_LAYERS = (
    "network.transformer.",
    "network.decoder.output.",
    "network.embedder.1.",
    "network.people.2.",
    "projection.",
)
ParameterGroups = dict[tuple[float, float], list[nn.Parameter]]  # By peak learning rate and weight decay.


class Trainer(ABC):
    """Optimises the parameters of `modules` that require gradients. Subclasses give the losses and learning rates."""

    def __init__(self, modules: nn.ModuleDict) -> None:
        move_to_device(modules)
        self._modules = modules
        self._optimisers = self._build_optimisers()

    def step(self, batch: Batch, progress: float) -> dict[str, Tensor]:
        """Update the network, and return the weighted losses. `progress`, from 0 to 1, sets the learning rate."""
        losses = {name: LOSS_WEIGHTS[name] * loss for name, loss in self._compute_losses(batch).items()}
        torch.stack(list(losses.values())).sum().backward()
        nn.utils.clip_grad_norm_(self._modules.parameters(), MAX_GRADIENT_NORM)
        rate_factor = min(progress / WARM_UP_FRACTION + 0.01, 1, (1.005 - progress) / DECAY_FRACTION)
        for optimiser in self._optimisers:
            for group in optimiser.param_groups:
                group["lr"] = rate_factor * group["peak_lr"]
            optimiser.step()
            optimiser.zero_grad()
        return {name: loss.detach() for name, loss in losses.items()}

    def state_dict(self) -> list[dict[str, Any]]:
        """Return all that `load_state_dict` needs to resume."""
        return [self._modules.state_dict(), *(optimiser.state_dict() for optimiser in self._optimisers)]

    def load_state_dict(self, states: list[dict[str, Any]]) -> None:
        """Resume from the result of `state_dict`."""
        self._modules.load_state_dict(states[0])
        for optimiser, state in zip(self._optimisers, states[1:], strict=True):
            optimiser.load_state_dict(state)

    @abstractmethod
    def _compute_losses(self, batch: Batch) -> dict[str, Tensor]: ...

    @abstractmethod
    def _get_peak_learning_rate(self, parameter_name: str) -> float: ...

    def _build_optimisers(self) -> list[torch.optim.Optimizer]:
        """Use Muon for the hidden dense convolutions, and AdamW for all other parameters."""
        muon_groups: ParameterGroups = defaultdict(list)
        adam_groups: ParameterGroups = defaultdict(list)
        for name, parameter in self._modules.named_parameters():
            if parameter.requires_grad:
                is_dense_convolution = parameter.ndim == 4 and parameter.shape[1] > 3
                uses_muon = is_dense_convolution and not name.startswith(ADAM_LAYERS)
                weight_decay = WEIGHT_DECAY if parameter.ndim > 1 and name.endswith(("weight", "original")) else 0.0
                groups = muon_groups if uses_muon else adam_groups
                groups[self._get_peak_learning_rate(name), weight_decay].append(parameter)
        return [
            Muon(_to_parameter_groups(muon_groups), {}),
            torch.optim.AdamW(_to_parameter_groups(adam_groups), betas=(0.9, 0.99)),
        ]


class NetworkTrainer(Trainer):
    """Trains all layers of `network` on the labels, and on the outputs of `teacher` if there is one."""

    def __init__(self, network: ProposerNetwork, teacher: ProposerNetwork | None = None) -> None:
        self._network = network
        self._teacher = teacher
        self._variant = VARIANTS[network.variant_name]
        modules = nn.ModuleDict({"network": network})
        if teacher is not None:
            move_to_device(teacher.eval())
            modules["projection"] = nn.Conv2d(self._variant.feature_dim, VARIANTS[teacher.variant_name].feature_dim, 1)
        super().__init__(modules)

    def _compute_losses(self, batch: Batch) -> dict[str, Tensor]:
        with enable_mixed_precision():
            output = self._network.train()(batch.images)
        losses = compute_label_losses(output, batch)
        if self._teacher is None:
            return losses
        with enable_mixed_precision():
            projected_output = output._replace(features=self._modules["projection"](output.features))
            with torch.no_grad():
                teacher_output = self._teacher(batch.images)
        return losses | compute_teacher_losses(projected_output, teacher_output, batch)

    def _get_peak_learning_rate(self, parameter_name: str) -> float:
        _, layer_name, *suffixes = parameter_name.split(".")
        if layer_name == "transformer":
            depth = self._variant.transformer_depth
            layer_number = int(suffixes[1]) + 1 if suffixes[0] == "blocks" else 0
            return TRANSFORMER_LEARNING_RATES[depth] * TRANSFORMER_LAYER_DECAY ** (depth - layer_number)
        return BACKBONE_LEARNING_RATE if layer_name in ("stem", "stages") else LEARNING_RATE


class DecoderTrainer(Trainer):
    """Fine-tunes the decoder of `network`. All other layers and all batch statistics stay, and so do the embeddings."""

    def __init__(self, network: ProposerNetwork | FusionNetwork) -> None:
        self._network = network.eval().requires_grad_(False)
        network.get_decoder().requires_grad_()
        super().__init__(nn.ModuleDict({"network": network}))

    def _compute_losses(self, batch: Batch) -> dict[str, Tensor]:
        with enable_mixed_precision():
            cells = self._network.predict_cells(batch.images)
        return compute_cell_losses(cells.float(), batch)

    def _get_peak_learning_rate(self, parameter_name: str) -> float:
        return FINE_TUNING_LEARNING_RATE


def _to_parameter_groups(groups: ParameterGroups) -> list[dict[str, Any]]:
    return [
        {"params": parameters, "peak_lr": learning_rate, "weight_decay": weight_decay}
        for (learning_rate, weight_decay), parameters in groups.items()
    ]
