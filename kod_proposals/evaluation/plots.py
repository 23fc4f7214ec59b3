"""Plots that correspond to Horbert et al.'s figures 5 to 7, and Chavali and Batra's figure 2."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from kod_proposals.core.array_types import FloatArray, IntArray
from kod_proposals.core.atomic_write import make_file_signature, write_atomically
from kod_proposals.evaluation.proposal_metrics import ProposalCurves
from kod_proposals.evaluation.sequence_metrics import SequenceEvaluation

PLOT_FILE_SIGNATURE = make_file_signature("eval")


def plot_proposal_curves(curves: ProposalCurves, output_directory: Path) -> str:
    """Plot recall, precision and average best overlap by the number of proposals, and return the file's name."""
    curves_by_label = {
        "recall": curves.recall,
        "precision": curves.precision,
        "average best overlap": curves.average_best_overlap,
    }
    proposal_counts = 1 + np.arange(len(curves.recall))
    path = output_directory / "precision_recall.png"
    return _plot_curves(path, "proposals per frame", "", proposal_counts, curves_by_label)


def plot_sequence_curves(evaluation: SequenceEvaluation, output_directory: Path) -> list[str]:
    """Plot the proposal curves, and recall by frame and by rank. Return the files' names."""
    recall_by_rank = evaluation.compute_recall_by_rank(evaluation.matched_objects)
    return [
        plot_proposal_curves(evaluation.compute_frame_curves(), output_directory),
        _plot_curves(
            output_directory / "recall_over_time.png",
            x_label="frame",
            y_label="global recall",
            x_values=np.array(list(evaluation.key_frame_labels)),
            curves_by_label={"hit so far": evaluation.compute_recall_by_key_frame()},
        ),
        _plot_curves(
            output_directory / "recall_over_candidates.png",
            x_label="candidates",
            y_label="global recall",
            x_values=np.arange(len(recall_by_rank)),
            curves_by_label={"found": recall_by_rank},
        ),
    ]


def plot_transfer_ablation(panels: dict[str, dict[str, FloatArray]], output_directory: Path) -> None:
    """Plot the six panels that `run_transfer_ablation` returns."""
    figure = Figure((12.6, 7.6), dpi=100, layout="constrained")
    for axes, (title, curves_by_label) in zip(figure.subplots(2, 3, sharey=True).flat, panels.items(), strict=True):
        axes.set(title=title, xlabel="boxes", ylabel="ABO", xlim=(0, 100), ylim=(0.2, 0.65))
        for label, curve in curves_by_label.items():
            axes.plot(1 + np.arange(len(curve)), curve, label=label)
        axes.grid(alpha=0.3)
        axes.legend(loc="lower right", fontsize="small")
    _save_figure(figure, output_directory / "abo_over_boxes.png")


def _plot_curves(
    path: Path, x_label: str, y_label: str, x_values: IntArray, curves_by_label: dict[str, FloatArray]
) -> str:
    """Plot curves with values from 0 to 1, and return the file's name."""
    figure = Figure((5.2, 3.6), dpi=120, layout="constrained")
    axes = figure.add_subplot(xlabel=x_label, ylabel=y_label, ylim=(0, 1.02))
    for label, curve in curves_by_label.items():
        axes.plot(x_values, curve, label=label)
    axes.grid(alpha=0.3)
    axes.legend()
    _save_figure(figure, path)
    return path.name


def _save_figure(figure: Figure, path: Path) -> None:
    with write_atomically(path, PLOT_FILE_SIGNATURE) as staged_path:
        figure.savefig(staged_path, metadata={"Comment": PLOT_FILE_SIGNATURE})
