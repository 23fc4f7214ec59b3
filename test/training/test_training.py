"""`kod train network` and `kod train svm`, and the files that they read and write."""

import shutil

import cv2
import numpy as np
import onnx
import pytest
import torch
from helpers.synthetic_images import OBJECT_COLOURS, draw_ellipses, make_background

from kod_proposals.cli.train import train as train_commands
from kod_proposals.codecs.image import encode_image
from kod_proposals.core.boxes import iou
from kod_proposals.core.paths import MODELS_DIRECTORY
from kod_proposals.errors import InputError
from kod_proposals.networks.model import load_model_info
from kod_proposals.networks.runtime import is_fusion_network, open_network
from kod_proposals.parameters import ProposerParameters
from kod_proposals.privacy.detector import PersonDetector
from kod_proposals.proposing.proposer import Proposer
from kod_proposals.scoring.svm import Svm
from kod_proposals.training.examples import read_labelled_examples
from kod_proposals.training.proposer import training_loop
from kod_proposals.training.proposer.architecture import ProposerNetwork
from kod_proposals.training.proposer.dataset import build_dataset
from kod_proposals.training.proposer.onnx_export import export_network
from kod_proposals.training.proposer.trainer import NetworkTrainer
from kod_proposals.training.proposer.weights import compute_weights_digest, load_network, save_network

BOXES = np.array([(50, 60, 50, 60), (130, 100, 50, 60), (210, 70, 50, 60)], float)


def draw_scene(boxes, seed):
    """The first object is a rectangle, and the others are ellipses."""
    image = draw_ellipses(make_background(320, 240, seed), boxes)
    return cv2.rectangle(image, tuple(map(int, boxes[0])), OBJECT_COLOURS[0], cv2.FILLED)


SCENE = draw_scene(BOXES, 9)


def write_stills(directory, labelled_count):
    """Each image has three objects, of which the first `labelled_count` are labelled."""
    random = np.random.default_rng(0)
    for name in ("images", "labels"):
        (directory / name).mkdir()
    for number in range(6):
        boxes = [(x + random.integers(20), random.integers(40, 140), 50, 60) for x in (50, 130, 210)]
        labels = draw_ellipses(np.zeros((240, 320), np.uint8), boxes, range(1, labelled_count + 1))
        (directory / f"images/{number}.png").write_bytes(encode_image(draw_scene(boxes, number), ".png"))
        (directory / f"labels/{number}.png").write_bytes(encode_image(labels, ".png"))
    return directory


@pytest.fixture(scope="module")
def stills(tmp_path_factory):
    return write_stills(tmp_path_factory.mktemp("stills"), 3)


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setitem(training_loop.BATCH_SIZES, "cpu", 2)
    monkeypatch.setitem(training_loop.VIEW_SIZES_PX, "cpu", 192)


def run_train(*arguments):
    train_commands.main(list(map(str, arguments)), standalone_mode=False)


def compute_scene_scores(network=""):
    proposals = Proposer(ProposerParameters(network=str(network))).update(SCENE)
    return ((iou(BOXES, proposals.boxes) > 0.6) * proposals.scores).max(1)


@pytest.fixture(scope="module")
def fine_tuned(tmp_path_factory):
    """The output directory of a training in which only the rectangle is an object."""
    directory = tmp_path_factory.mktemp("fine-tuned")
    run_train("network", write_stills(directory, 1), "-o", directory / "out", "--steps", 16)
    return directory / "out"


def test_fine_tuning_lowers_the_scores_of_unlabelled_objects(fine_tuned):
    before = compute_scene_scores()
    after = compute_scene_scores(fine_tuned / "proposer.onnx")
    assert min(*before, after[0]) > 0.3
    assert (after[1:] < 0.9 * before[1:]).all()


def test_fine_tuning_keeps_the_embeddings_and_their_thresholds(fine_tuned):
    tuned = ProposerParameters(network=str(fine_tuned / "proposer.onnx"))
    assert load_model_info(tuned) == load_model_info(ProposerParameters())
    similarities = Proposer(tuned).embed_boxes(SCENE, BOXES) * Proposer(ProposerParameters()).embed_boxes(SCENE, BOXES)
    assert similarities.sum(1).min() > 0.95


def test_fine_tuning_changes_only_the_decoder(fine_tuned):
    before = load_network(MODELS_DIRECTORY / "proposer.npz").state_dict()
    after = load_network(fine_tuned / "proposer.npz").state_dict()
    changed_keys = [key for key in before if not torch.allclose(before[key], after[key], atol=1e-6)]
    assert {key.split(".")[0] for key in changed_keys} == {"top"}


def test_a_finished_training_leaves_only_the_network(fine_tuned):
    assert sorted(path.name for path in fine_tuned.iterdir()) == ["proposer.npz", "proposer.onnx"]


def test_weights_of_format_1_are_fine_tuned_into_a_network_of_format_1(stills, tmp_path, small_batches):
    with np.load(MODELS_DIRECTORY / "proposer.npz") as arrays:
        base_arrays = {key: arrays[key] for key in arrays if "." in key and not key.startswith("top.")}
    np.savez(tmp_path / "format-1.npz", **base_arrays)  # As the first release wrote it: no head, and no format.
    run_train("network", stills, "--start", tmp_path / "format-1.npz", "-o", tmp_path, "--steps", 2)
    assert not is_fusion_network(open_network(tmp_path / "proposer.onnx"))
    assert compute_scene_scores(tmp_path / "proposer.onnx").min() > 0.3
    before = base_arrays["head.weight"].astype(float)
    with np.load(tmp_path / "proposer.npz") as arrays:
        assert 0 < np.linalg.norm(arrays["head.weight"] - before) < 0.1 * np.linalg.norm(before)


@pytest.fixture(scope="module")
def new_network_directory(stills, tmp_path_factory):
    """The output of two steps of distillation. Random weights stand in for the downloaded ones."""
    directory = tmp_path_factory.mktemp("new-network")
    torch.manual_seed(0)
    save_network(ProposerNetwork("small"), directory / "teacher.npz")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setitem(training_loop.BATCH_SIZES, "cpu", 2)
        monkeypatch.setattr("kod_proposals.training.proposer.weights.download_pretrained_network", ProposerNetwork)
        options = "--start", "imagenet", "--distil", directory / "teacher.npz", "--steps", 2
        run_train("network", stills, "-o", directory / "out", *options)
    return directory / "out"


def test_a_new_network_has_embeddings_of_its_own(new_network_directory):
    parameters = ProposerParameters(network=str(new_network_directory / "proposer.onnx"))
    assert load_model_info(parameters).name != load_model_info(ProposerParameters()).name


@pytest.mark.parametrize("size", [(640, 480), (352, 640)])
def test_a_new_networks_export_agrees_with_its_weights(new_network_directory, size):
    image = cv2.resize(SCENE, size)
    session = open_network(new_network_directory / "proposer.onnx")
    (appearance,) = session.run(["appearance"], {"image": cv2.cvtColor(image, cv2.COLOR_BGR2BGRA)[None]})
    with torch.no_grad():
        network = load_network(new_network_directory / "proposer.npz").eval()
        expected = network(torch.from_numpy(image[None]).permute(0, 3, 1, 2).float()).appearance.permute(0, 2, 3, 1)
    assert np.linalg.norm(appearance - expected.numpy()) < 0.2 * expected.norm()


def test_no_person_detector_is_written_without_labelled_people(new_network_directory):
    assert not (new_network_directory / "people.onnx").exists()


def test_a_new_networks_person_output_serves_as_the_person_detector(tmp_path):
    network = ProposerNetwork("small")
    torch.nn.init.constant_(network.get_parameter("people.2.bias"), 50)
    onnx.save(export_network(network, [SCENE], ["people"]), tmp_path / "people.onnx")
    assert PersonDetector(tmp_path / "people.onnx").mask(SCENE).all()


@pytest.mark.parametrize("name", ["proposer.npz", "proposer.onnx", "people.onnx"])
def test_an_existing_network_is_never_overwritten(stills, tmp_path, name):
    shutil.copy(MODELS_DIRECTORY / name, tmp_path)
    with pytest.raises(InputError, match="would overwrite"):
        run_train("network", stills, "-o", tmp_path)


@pytest.mark.parametrize("name", ["people.onnx", "svm_paper.npz"])
def test_a_file_of_another_type_is_rejected_as_weights(name):
    with pytest.raises(InputError, match="is not a proposer"):
        load_network(MODELS_DIRECTORY / name)


def test_weights_of_a_newer_format_are_rejected(tmp_path):
    np.savez(tmp_path / "newer.npz", format=4)
    with pytest.raises(InputError, match="newer version"):
        load_network(tmp_path / "newer.npz")


def test_an_interrupted_training_resumes_to_the_same_weights(stills, tmp_path, monkeypatch, small_batches):
    monkeypatch.setattr(training_loop, "CHECKPOINT_INTERVAL_STEPS", 2)
    dataset = build_dataset(list(read_labelled_examples([stills])))
    progress_values = []

    class InterruptibleTrainer(NetworkTrainer):
        max_progress = 1

        def step(self, batch, progress):
            if progress > self.max_progress:
                raise KeyboardInterrupt
            progress_values.append(progress)
            return super().step(batch, progress)

    def run_training(checkpoint_name, max_progress=1):
        progress_values.clear()
        torch.manual_seed(0)
        network = ProposerNetwork("small")
        trainer = InterruptibleTrainer(network)
        trainer.max_progress = max_progress
        training_loop.run_steps(trainer, dataset, 4, tmp_path / checkpoint_name)
        return compute_weights_digest(network)

    expected_digest = run_training("complete.pt")
    with pytest.raises(KeyboardInterrupt):
        run_training("interrupted.pt", max_progress=0.75)
    assert run_training("interrupted.pt") == expected_digest
    assert progress_values == [0.625, 0.875]


def test_an_svm_is_trained_on_stills_and_stored_as_plain_arrays(run_kod, stills, tmp_path):
    output = run_kod("train", "svm", stills, "-o", tmp_path / "svm.npz", "--preset", "paper", "--set", "count=30")
    assert float(output.split("ROC area ")[1][:5]) > 0.85
    assert len(Svm.load(str(tmp_path / "svm.npz")).names) == 11
