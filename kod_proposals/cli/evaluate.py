"""`kod eval`: evaluates a run, a proposal file or a transfer database against labels."""

import json
from pathlib import Path

import click

from kod_proposals.cli import options
from kod_proposals.core.sqlite_format import is_sqlite_file
from kod_proposals.errors import InputError

METRIC_DECIMAL_COUNT = 3
ABLATION_PROPOSAL_COUNTS = (20, 67, 100)

Metrics = dict[str, float]


@click.command("eval")
@click.argument("result_path", type=options.EXISTING_PATH_TYPE, metavar="RESULT")
@click.argument("labels_path", type=options.PATH_TYPE, metavar="LABELS")
@click.option(
    "-o",
    "--output",
    "output_directory",
    type=options.PATH_TYPE,
    metavar="DIR",
    help="Also write plots and, for a run, a report.",
)
@click.option("--input", "input_path", type=options.PATH_TYPE, help="The run's input, for crops of the missed objects.")
@options.topic
@click.option(
    "--peer",
    "peer_path",
    type=options.PATH_TYPE,
    metavar="FILE.json",
    help="For a database: proposals to compare with.",
)
@click.option(
    "--earlier",
    "earlier_paths",
    type=(options.PATH_TYPE, options.PATH_TYPE),
    metavar="DIR LABELS",
    help="An earlier run into the same store.",
)
def evaluate(
    result_path: Path,
    labels_path: Path,
    output_directory: Path | None,
    input_path: Path | None,
    topic: str | None,
    peer_path: Path | None,
    earlier_paths: tuple[Path, Path] | None,
) -> None:
    """Evaluate a directory from `kod run`, a file from `kod propose` or a database from `kod index`, and print JSON.

    LABELS are label images, COCO JSON, VOC XML or MOT text.
    """
    if output_directory:
        output_directory.mkdir(parents=True, exist_ok=True)
    metrics: Metrics | dict[str, Metrics]
    if result_path.is_dir():
        metrics = _evaluate_run(result_path, labels_path, output_directory, input_path, topic, earlier_paths)
    elif is_sqlite_file(result_path):
        metrics = _evaluate_database(result_path, labels_path, output_directory, peer_path)
    else:
        metrics = _evaluate_proposals(result_path, labels_path, output_directory)
    click.echo(json.dumps(metrics))


def _evaluate_proposals(proposals_path: Path, labels_path: Path, output_directory: Path | None) -> Metrics:
    from kod_proposals.datasets.labels import read_labels
    from kod_proposals.evaluation.proposal_metrics import compute_proposal_curves
    from kod_proposals.results.proposal_file import read_proposals

    true_boxes_by_image = {name: labels.boxes[labels.is_evaluated] for name, labels in read_labels(labels_path).items()}
    proposals_by_image = read_proposals(proposals_path)
    if proposals_by_image and proposals_by_image.keys().isdisjoint(true_boxes_by_image):
        raise InputError(f"{proposals_path} and {labels_path} have no image name in common")
    curves = compute_proposal_curves(true_boxes_by_image, proposals_by_image)
    if output_directory:
        from kod_proposals.evaluation.plots import plot_proposal_curves

        plot_proposal_curves(curves, output_directory)
    return _round_metrics(curves.compute_metrics())


def _evaluate_database(
    database_path: Path, labels_path: Path, output_directory: Path | None, peer_path: Path | None
) -> dict[str, Metrics]:
    from kod_proposals.evaluation.transfer_ablation import run_transfer_ablation

    curves_by_panel = run_transfer_ablation(database_path, labels_path, peer_path)
    if output_directory:
        from kod_proposals.evaluation.plots import plot_transfer_ablation

        plot_transfer_ablation(curves_by_panel, output_directory)
    metrics_by_variant = {}
    for curves in curves_by_panel.values():
        for variant_name, average_best_overlaps in curves.items():
            metrics = {f"abo@{count}": average_best_overlaps[count - 1] for count in ABLATION_PROPOSAL_COUNTS}
            metrics_by_variant[variant_name] = _round_metrics(metrics)
    return metrics_by_variant


def _evaluate_run(
    run_directory: Path,
    labels_path: Path,
    output_directory: Path | None,
    input_path: Path | None,
    topic: str | None,
    earlier_paths: tuple[Path, Path] | None,
) -> Metrics:
    from kod_proposals.datasets.labels import read_key_frame_labels, read_object_names
    from kod_proposals.evaluation.map_metrics import (
        compute_change_metrics,
        compute_location_metrics,
        compute_revisit_metrics,
    )
    from kod_proposals.evaluation.sequence_metrics import SequenceEvaluation
    from kod_proposals.results.run_reader import read_run_results

    evaluation = SequenceEvaluation(read_run_results(run_directory), read_key_frame_labels(labels_path))
    metrics = evaluation.compute_metrics()
    if (labels_path / "positions.json").is_file():
        metrics |= compute_location_metrics(evaluation, labels_path / "positions.json")
    if (labels_path / "things.json").is_file() and (run_directory / "changes.json").is_file():
        metrics |= compute_change_metrics(run_directory / "changes.json", labels_path / "things.json")
    if earlier_paths:
        earlier_run_directory, earlier_labels_path = earlier_paths
        earlier_evaluation = SequenceEvaluation(
            read_run_results(earlier_run_directory), read_key_frame_labels(earlier_labels_path)
        )
        object_names = [read_object_names(earlier_labels_path), read_object_names(labels_path)]
        metrics |= compute_revisit_metrics(earlier_evaluation, evaluation, object_names)
    metrics = _round_metrics(metrics)
    if output_directory:
        from kod_proposals.evaluation.report import write_evaluation_report
        from kod_proposals.io.inputs import open_input
        from kod_proposals.io.recording import InputOptions

        recording = open_input(input_path, InputOptions(topic)) if input_path else None
        write_evaluation_report(evaluation, metrics, run_directory, labels_path, recording, output_directory)
    return metrics


def _round_metrics(metrics: Metrics) -> Metrics:
    return {
        name: value if isinstance(value, int) else round(float(value), METRIC_DECIMAL_COUNT)
        for name, value in metrics.items()
    }
