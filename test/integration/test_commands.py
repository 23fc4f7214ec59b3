"""All commands overwrite only their own outputs, skip only up-to-date jobs, and follow their options."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner
from helpers.paths import REPOSITORY_ROOT

from kod_proposals.batch import plan_jobs, run_jobs
from kod_proposals.cli.main import kod
from kod_proposals.codecs.image import encode_image
from kod_proposals.core.paths import MODELS_DIRECTORY
from kod_proposals.errors import InputError
from kod_proposals.io.recording import InputOptions
from kod_proposals.presets import load_parameters
from kod_proposals.scoring.svm import Svm


@pytest.fixture(autouse=True)
def home(tmp_path, demo_frames, monkeypatch):
    """The home and working directory. It contains the labelled image set `set`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("images", "labels"):
        (tmp_path / "set" / name).mkdir(parents=True)
    for number, shot in enumerate(demo_frames[:8]):
        (tmp_path / f"set/images/{number}.jpg").write_bytes(encode_image(shot.image, ".jpg"))
    (tmp_path / "set/labels/0.png").write_bytes(encode_image(np.pad(np.ones((80, 80), np.uint8), 200), ".png"))
    return tmp_path


def invoke_kod(command_line):
    return CliRunner().invoke(kod, command_line.split(), catch_exceptions=False, standalone_mode=False)


@pytest.mark.parametrize(
    ("setup_command", "command", "output_name"),
    [
        ("", "propose set -o out.json", "out.json"),
        ("index set -o db", "propose set -o p.json --method transfer --database db --explain q.png", "q.png"),
        ("", "run set/images -o out --video overlay.mp4", "overlay.mp4"),
        ("", "demo scene.mkv --seconds 0.1", "scene.mkv"),
        ("propose set -o p.json", "eval p.json set -o plots", "plots/precision_recall.png"),
        ("run set/images -o out", "eval out set -o plots", "plots/evaluation.html"),
    ],
)
def test_a_command_replaces_its_own_file_and_no_other(home, setup_command, command, output_name):
    if setup_command:
        invoke_kod(setup_command)
    for _ in range(2):
        invoke_kod(command)
    foreign_content = '[{"image_id": 1, "bbox": [1, 2, 3, 4], "score": 1}]'
    (home / output_name).write_text(foreign_content)
    with pytest.raises(InputError, match="not from an earlier run"):
        invoke_kod(command)
    assert (home / output_name).read_text() == foreign_content
    assert not list(home.rglob(".partial*"))


@pytest.mark.parametrize(
    ("command", "file_name", "content"),
    [
        ("run set/images -o out", "out/candidates.json", '{"format": "ballot", "candidates": ["Ada"]}'),
        ("run set/images -o out", "out/events.jsonl", '{"event": "login", "user": "ada"}\n'),
        ("run set/images -o out", "out/tracks.csv", "frame,id,x,y,w,h,score,stamp,notes\n"),
        ("run set/images -o out", "out/crops/id7-view3.jpg", "copied from another run"),
        ("propose set -o notes.json", "notes.json", '[\n\n"a note"\n]\n'),
    ],
)
def test_a_file_that_resembles_an_output_is_not_replaced(home, command, file_name, content):
    path = home / file_name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content)
    with pytest.raises(InputError, match="not from an earlier run"):
        invoke_kod(command)
    assert path.read_text() == content


def test_an_svm_replaces_only_an_svm(home):
    Svm.load("paper").save(shutil.copy(MODELS_DIRECTORY / "svm_learned.npz", home / "svm.npz"))
    assert len(Svm.load("~/svm.npz").names) == len(Svm.load("paper").names)
    np.savez(home / "weights.npz", format=1)
    with pytest.raises(InputError, match="not from an earlier run"):
        invoke_kod("train svm set -o weights.npz")


@pytest.mark.parametrize(
    ("options", "expected_count"),
    [("", 200), ("--set count=10", 10), ("--set count=10 -n 5", 5), ("--preset ~/own.yaml", 7)],
)
def test_propose_follows_the_count_options_and_expands_a_tilde(home, options, expected_count):
    (home / "own.yaml").write_text("proposer:\n  ros__parameters:\n    count: 7\n")
    invoke_kod(f"propose ~/set/images/0.jpg --output=~/p.json {options}")
    assert len(json.loads((home / "p.json").read_text())) == expected_count


def test_a_batch_runs_again_when_a_file_that_it_names_has_changed_or_gone(home):
    def run_batch():
        """Return the set of the last words of the status lines, with "failed" for a failed job."""
        parameters = load_parameters("default", ["ignore_mask=~/mask.png", "model=svm.npz", "store=home.store"])
        inputs = [home / "set/images", shutil.copytree(home / "set/images", home / "b", dirs_exist_ok=True)]
        jobs = plan_jobs(inputs, home / "out", parameters, InputOptions())
        return {line.split()[-1] if succeeded else "failed" for _, succeeded, line in run_jobs(jobs, 1)}

    def write_mask(side_px):
        (home / "mask.png").write_bytes(encode_image(np.zeros((side_px, side_px), np.uint8), ".png"))

    write_mask(20)
    shutil.copy(MODELS_DIRECTORY / "svm_learned.npz", "svm.npz")
    assert run_batch() == {"candidates"}
    assert run_batch() == {"done"}
    write_mask(200)
    assert run_batch() == {"candidates"}
    (home / "home.store").unlink()
    assert run_batch() == {"candidates"}
    assert run_batch() == {"done"}
    (home / "svm.npz").unlink()
    assert run_batch() == {"failed"}


def test_proposing_imports_only_what_it_uses(home):
    # An import of a module that is None in sys.modules fails.
    unused = ["av", "jinja2", "joblib", "matplotlib", "PIL", "pycocotools", "rosbags", "scipy.ndimage", "sklearn"]
    script = f"import sys; sys.modules.update(dict.fromkeys({unused})); from kod_proposals.cli.main import main; main()"
    subprocess.run(
        [sys.executable, "-c", script, "propose", home / "set", "-o", home / "p.json"], cwd=REPOSITORY_ROOT, check=True
    )
    assert json.loads((home / "p.json").read_text())
