"""kod train"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from kod_proposals.cli import options
from kod_proposals.core.paths import MODELS_DIRECTORY, expand_user_path
from kod_proposals.errors import InputError, require_extra

if TYPE_CHECKING:
    from kod_proposals.training.examples import Example
    from kod_proposals.training.proposer.output_directory import OutputDirectory

SHIPPED_WEIGHTS = MODELS_DIRECTORY / "proposer.npz"


@click.group()
def train() -> None:
    """Trains the proposer's network or the scorer's SVM on your own recordings or labels."""


def _make_steps_option(default: int) -> Any:
    return click.option("--steps", default=default, type=click.IntRange(1), help="Batches to train on.")


@train.command("network")
@click.argument("sets", type=options.PATH_TYPE, nargs=-1, required=True, metavar="LABELLED_STILLS...")
@options.output_directory
@_make_steps_option(1000)
@click.option("--start", default="shipped", metavar="shipped|imagenet|FILE.npz", help="The weights to start from.")
@click.option("--variant", type=click.Choice(["small", "default", "thorough"]), help="With imagenet: the size.")
@click.option(
    "--distil", type=options.PATH_TYPE, metavar="FILE.npz", help="With imagenet: a thorough network to imitate."
)
@click.option("--teacher", is_flag=True, help="Has an ensemble of models label what the labels leave out.")
@click.option("--unlabelled", type=options.PATH_TYPE, multiple=True, metavar="DIR", help="With --teacher: more images.")
@click.option("--background", multiple=True, metavar="CLASS", help="A labelled class that is no object.")
def train_network(
    output: Path, steps: int, start: str, variant: str | None, distil: Path | None, **example_options: Any
) -> None:
    """Fine-tunes the proposer's network, or trains a new one. The same command resumes."""
    if start != "imagenet" and (variant or distil):
        raise InputError(f"--variant and --distil need --start imagenet, not --start {start}")
    output_directory = _open_output_directory(output)

    from kod_proposals.training.proposer.training_loop import fine_tune_network, train_new_network
    from kod_proposals.training.proposer.weights import download_pretrained_network, load_network, load_teacher

    if start == "imagenet":
        teacher = load_teacher(distil) if distil else None
        examples = _read_examples(output, **example_options)
        train_new_network(download_pretrained_network(variant or "default"), examples, output_directory, steps, teacher)
    else:
        network = load_network(SHIPPED_WEIGHTS if start == "shipped" else expand_user_path(start))
        fine_tune_network(network, _read_examples(output, **example_options), output_directory, steps)
    _print_usage_hint(output)


@train.command("site")
@click.argument("sources", type=options.PATH_TYPE, nargs=-1, required=True, metavar="INPUT...")
@options.output_directory
@click.option(
    "--store", type=options.PATH_TYPE, metavar="FILE", help="A store whose named and hidden objects are labels."
)
@click.option("--frames", default=200, type=click.IntRange(1), help="The most frames to label, of all inputs together.")
@_make_steps_option(600)
@options.topic
def train_site(
    sources: tuple[Path], output: Path, store: Path | None, frames: int, steps: int, topic: str | None
) -> None:
    """Learns your site from its unlabelled videos or bags. It downloads OWL-ViT and SAM, 0.8 GB, to label them."""
    output_directory = _open_output_directory(output)

    from kod_proposals.io.inputs import open_input
    from kod_proposals.io.recording import InputOptions
    from kod_proposals.parameters import ProposerParameters
    from kod_proposals.proposing.proposer import Proposer
    from kod_proposals.training.examples import Example
    from kod_proposals.training.proposer.site_adaptation import StoreLabels, select_sharp_frames
    from kod_proposals.training.proposer.training_loop import fine_tune_network
    from kod_proposals.training.proposer.weights import load_network

    proposer = Proposer(ProposerParameters())
    store_labels = StoreLabels.read_store(store, proposer) if store else None
    images = (shot.image for source in sources for shot in open_input(source, InputOptions(topic)).shots)
    examples = _complete_examples(output, [Example.from_image(image) for image in select_sharp_frames(images, frames)])
    if store_labels is not None:
        examples = [store_labels.correct_example(example, proposer) for example in examples]
    fine_tune_network(load_network(SHIPPED_WEIGHTS), examples, output_directory, steps)
    _print_usage_hint(output)


def _open_output_directory(output: Path) -> "OutputDirectory":
    with require_extra("train", "training"):
        from kod_proposals.training.proposer.output_directory import OutputDirectory

    return OutputDirectory(output)


def _read_examples(
    output: Path, sets: tuple[Path], teacher: bool, unlabelled: tuple[Path], background: tuple[str]
) -> "list[Example]":
    from kod_proposals.training.examples import read_labelled_examples, read_unlabelled_examples

    if unlabelled and not teacher:
        raise InputError("--unlabelled needs --teacher")
    examples = [*read_labelled_examples(sets, background), *read_unlabelled_examples(unlabelled)]
    return _complete_examples(output, examples) if teacher else examples


def _complete_examples(output: Path, examples: "list[Example]") -> "list[Example]":
    from kod_proposals.training.pseudo_labels.label_cache import LabelCache

    with require_extra("train", "labelling"):
        return LabelCache(output / "teacher").complete_examples(examples)


def _print_usage_hint(output: Path) -> None:
    click.echo(f"Use it with --set proposer.network={output / 'proposer.onnx'}")


@train.command("svm")
@click.argument("sets", type=options.PATH_TYPE, nargs=-1, metavar="[LABELLED_STILLS]...")
@click.option("--video", "videos", type=(options.PATH_TYPE, options.PATH_TYPE), multiple=True, metavar="INPUT LABELS")
@click.option("-o", "--output", type=options.PATH_TYPE, required=True, metavar="FILE.npz", help="The file to write.")
@click.option("--stills", default=300, type=click.IntRange(1), help="The most stills to film with a simulated camera.")
@options.preset
@options.overrides
def train_svm(
    sets: tuple[Path], videos: tuple[tuple[Path, Path]], output: Path, stills: int, preset: str, overrides: tuple[str]
) -> None:
    """Fits an SVM to the tracks that a preset makes on labelled stills and videos."""
    from tqdm import tqdm

    from kod_proposals.core.atomic_write import check_output_path
    from kod_proposals.presets import load_parameters
    from kod_proposals.scoring.svm import SVM_FILE_SIGNATURE
    from kod_proposals.tracking.tracks import FEATURES, REGION_FEATURE_NAMES
    from kod_proposals.training.svm.fit import fit_svm
    from kod_proposals.training.svm.track_samples import collect_track_samples, open_video_clip, simulate_still_clips

    parameters = load_parameters(preset, overrides)
    clips = simulate_still_clips(sets, stills) + [open_video_clip(*pair) for pair in videos]
    if not clips:
        raise InputError("give labelled stills, or --video INPUT LABELS")
    check_output_path(output, SVM_FILE_SIGNATURE)
    samples = collect_track_samples(tqdm(clips, unit="clip", disable=None), parameters)
    svm, roc_area = fit_svm(samples, FEATURES if parameters.proposer.method == "learned" else REGION_FEATURE_NAMES)
    svm.save(output)
    click.echo(
        f"{len(samples)} samples, cross-validated ROC area {roc_area:.3f}. Use it with --set scorer.model={output}"
    )


@train.command("ranker")
@click.option(
    "--video",
    "videos",
    type=(options.PATH_TYPE, options.PATH_TYPE),
    multiple=True,
    required=True,
    metavar="INPUT LABELS",
)
@click.option("-o", "--output", type=options.PATH_TYPE, required=True, metavar="FILE.npz", help="The file to write.")
@options.preset
@options.overrides
def train_ranker(videos: tuple[tuple[Path, Path]], output: Path, preset: str, overrides: tuple[str]) -> None:
    """Fits the SVM that scores candidates, on four or more labelled videos of different rooms."""
    from tqdm import tqdm

    from kod_proposals.core.atomic_write import check_output_path
    from kod_proposals.datasets.labels import read_key_frame_labels
    from kod_proposals.io.inputs import open_input
    from kod_proposals.pipeline import Pipeline
    from kod_proposals.presets import load_parameters
    from kod_proposals.scoring.svm import SVM_FILE_SIGNATURE
    from kod_proposals.training.svm.candidate_samples import collect_candidate_samples, fit_ranker, list_all_candidates
    from kod_proposals.training.svm.fit import FOLD_COUNT

    if len(videos) <= FOLD_COUNT:
        raise InputError(f"--video is given {len(videos)} times; calibration needs more than {FOLD_COUNT} videos")
    check_output_path(output, SVM_FILE_SIGNATURE)
    parameters = list_all_candidates(load_parameters(preset, overrides))
    labels = [read_key_frame_labels(labels_path) for _, labels_path in videos]
    samples = []
    for group, (video, _) in enumerate(tqdm(videos, unit="video", disable=None)):
        with Pipeline(parameters) as pipeline:
            steps = pipeline.run(open_input(video).shots)
            samples.append(collect_candidate_samples(pipeline.consolidator, steps, labels[group], group))
    svm, roc_area = fit_ranker(samples)
    svm.save(output)
    click.echo(f"Cross-validated ROC area {roc_area:.3f}. Use it with --set ranker={output}")
