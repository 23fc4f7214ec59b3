"""A support vector machine with an RBF kernel. It is plain arrays, so that its files need no pickle or scikit-learn."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray

from kod_proposals.core.array_types import FloatArray, Scores
from kod_proposals.core.atomic_write import write_atomically
from kod_proposals.core.paths import MODELS_DIRECTORY, expand_user_path
from kod_proposals.errors import InputError
from kod_proposals.tracking.tracks import FEATURES

SVM_FORMAT_VERSION = 1
SVM_FILE_SIGNATURE = r"platt\.npy"
BUILT_IN_MODEL_NAMES = ("learned", "paper", "candidates")


def sigmoid(x: FloatArray) -> FloatArray:
    """Return 1 / (1 + exp(-x)), in a form that cannot overflow."""
    return 0.5 + 0.5 * np.tanh(x / 2)


@dataclass(frozen=True)
class Svm:
    """A fitted SVM with F features and S support vectors. The field names are the keys of its `.npz` file."""

    names: NDArray[np.str_]  # (F,): the names of its features.
    mean: FloatArray  # (F,)
    scale: FloatArray  # (F,): includes the square root of the kernel's gamma.
    vectors: FloatArray  # (S, F): the support vectors, centred and scaled.
    weights: FloatArray  # (S,): the dual coefficients.
    intercept: FloatArray
    platt: FloatArray  # (2,): the slope and offset that map a decision to the logit of being an object.

    def compute_decisions(self, features: FloatArray, column_names: Sequence[str] = FEATURES) -> FloatArray:
        """Return intercept + sum(weight exp(-|x - vector|^2)) for each row of `features`. An object's is positive.

        `features` is (N, len(column_names)), and x is its centred and scaled subset that the model uses.
        """
        columns = [column_names.index(name) for name in self.names]
        x = (features[:, columns] - self.mean) * self.scale
        exponents = 2 * x @ self.vectors.T
        exponents -= (x**2).sum(1, keepdims=True)
        exponents -= (self.vectors**2).sum(1)
        return np.exp(exponents, out=exponents) @ self.weights + self.intercept

    def to_probabilities(self, decisions: FloatArray) -> Scores:
        """Convert decisions to the probability of being an object, by Platt scaling."""
        slope, offset = self.platt[0], self.platt[1]
        return sigmoid(slope * decisions.astype(float) + offset)

    def save(self, path: Path) -> None:
        """Write the model to `path` atomically."""
        with write_atomically(path, SVM_FILE_SIGNATURE) as temporary_path, temporary_path.open("wb") as file:
            np.savez(file, format=SVM_FORMAT_VERSION, **vars(self))

    @classmethod
    def load(cls, name: str, column_names: Sequence[str] = FEATURES) -> "Svm":
        """Load a built-in model by its name, or any other by its path. Its features must be among `column_names`."""
        path = MODELS_DIRECTORY / f"svm_{name}.npz" if name in BUILT_IN_MODEL_NAMES else expand_user_path(name)
        try:
            with np.load(path) as file:
                arrays = dict(file)
            version = arrays.pop("format")
            if version == SVM_FORMAT_VERSION:
                svm = cls(**arrays)
                # One evaluation checks that the arrays' shapes are consistent.
                svm.to_probabilities(svm.compute_decisions(np.zeros((1, len(column_names))), column_names))
                return svm
        except (ValueError, LookupError, TypeError, EOFError, BadZipFile) as error:
            raise InputError(f"{path} is not an SVM from `kod train svm`") from error
        raise InputError(f"{path} has format {version}, and this version reads format {SVM_FORMAT_VERSION}")
