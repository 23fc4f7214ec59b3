"""The Muon optimiser (Jordan et al., 2024) for convolutions. PyTorch's implementation takes only matrices."""

from collections import defaultdict

import torch
from torch import Tensor

from kod_proposals.training.device import enable_mixed_precision

MOMENTUM = 0.92
UPDATE_RMS = 0.2  # That of a typical Adam update, so that the two optimisers share learning rates.
NEWTON_SCHULZ_STEP_COUNT = 5


class Muon(torch.optim.Optimizer):
    """Moves each weight along its orthogonalised Nesterov momentum. Groups need `lr` and `weight_decay`."""

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights_by_shape = defaultdict(list)
            for weight in group["params"]:
                weights_by_shape[weight.shape].append(weight)
            # Weights of one shape are processed as one batch, which saves most of the kernel launches.
            for weights in weights_by_shape.values():
                gradients = torch.stack([weight.grad for weight in weights])
                momenta = self.state[weights[0]].setdefault("momenta", torch.zeros_like(gradients))
                momenta.lerp_(gradients, 1 - MOMENTUM)
                updates = _orthogonalise(gradients.lerp(momenta, MOMENTUM).flatten(2)).reshape(gradients.shape)
                for weight, update in zip(weights, updates, strict=True):
                    weight.mul_(1 - group["lr"] * group["weight_decay"])
                    weight.sub_(update, alpha=group["lr"] * UPDATE_RMS)


def _orthogonalise(matrices: Tensor) -> Tensor:
    """Approximate the polar factors of (N, rows, columns) matrices, scaled to entries with an RMS of about 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalise(matrices.mT).mT
    factors = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-9)
    with enable_mixed_precision():
        for _ in range(NEWTON_SCHULZ_STEP_COUNT):
            gram = factors @ factors.mT
            polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
            factors = torch.baddbmm(factors, polynomial, factors, beta=3.4445)
    return factors.float() * matrices.shape[2] ** 0.5
