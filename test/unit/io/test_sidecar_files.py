"""Calibration and trajectory files beside an image directory."""

import json

import pytest
from helpers.recordings import read_frames
from helpers.sensor_messages import BLACK_IMAGE

from kod_proposals.codecs.image import encode_image
from kod_proposals.errors import InputError
from kod_proposals.io.inputs import open_input
from kod_proposals.io.recording import InputOptions


@pytest.fixture
def image_directory(tmp_path):
    """A directory of four images, with a calibration that is named after it."""
    directory = tmp_path / "walk"
    directory.mkdir()
    for number in range(4):
        (directory / f"{number}.png").write_bytes(encode_image(BLACK_IMAGE, ".png"))
    (tmp_path / "walk.camera.json").write_text(json.dumps({"fx": 30, "fy": 31, "cx": 16, "cy": 12}))
    return directory


@pytest.mark.parametrize(
    "text",
    [
        "0 0 0 0 0 0 0 1\n0.3 3 0 0 0 0 0 1",
        "\ufeff# timestamp tx ty tz qx qy qz qw\r\n3e-1,3,0,0,0,0,0,1\r\n\r\n0.0\t0 0 0 0 0 0 1 \r\n",
        '"time";"x";"y";"z";"qx";"qy";"qz";"qw"\n"0";0;0;0;0;0;0;1\n0.3;3;0;0;0;0;0;1;',
        "# frame tx ty tz qx qy qz qw\n" + "".join(f"{number} {number} 0 0 0 0 0 1\n" for number in range(9)),
        "".join(f"1700000000.{number} {number} 0 0 0 0 0 1\n" for number in range(4)),
    ],
    ids=["plain", "mixed_delimiters", "spreadsheet", "frame_numbers", "different_clock"],
)
def test_trajectory_named_after_the_input_is_used(image_directory, text):
    image_directory.with_suffix(".tum").write_bytes(text.encode())
    shots = read_frames(image_directory, frame_rate_hz=10)
    assert [shot.sensing.pose.matrix[0, 3] for shot in shots] == pytest.approx([0, 1, 2, 3])
    assert shots[0].sensing.lens.camera_matrix[1].tolist() == [0, 31, 12]


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        ("0 1 2 3", "line 1"),
        ("# t x y z qw qx qy qz\n0 0 0 0 1 0 0 0", "qw first"),
        ("nan 0 0 0 0 0 0 1", "line 1"),
        ("", "no pose"),
        ("1.7e9 0 0 0 0 0 0 1", "clock"),
    ],
)
def test_invalid_trajectory_is_rejected_with_its_cause(image_directory, text, expected_error):
    image_directory.with_suffix(".tum").write_text(text)
    with pytest.raises(InputError, match=expected_error):
        open_input(image_directory)


def test_files_with_other_names_are_used_only_on_request(image_directory):
    trajectory_path = image_directory.with_name("poses.txt")
    trajectory_path.write_text("0 5 0 0 0 0 0 1")
    calibration_path = image_directory.with_name("ost.yaml")
    calibration_path.write_text(
        "image_width: 64\nimage_height: 48\ncamera_matrix: {data: [60, 0, 32, 0, 60, 24, 0, 0, 1]}\n"
        "distortion_model: equidistant\ndistortion_coefficients: {data: [1e-2, 0, 0, 0]}"
    )
    assert read_frames(image_directory)[0].sensing.pose is None
    sensing = read_frames(image_directory, poses=str(trajectory_path), calibration=calibration_path)[0].sensing
    assert sensing.pose.matrix[0, 3] == 5
    assert (sensing.lens.image_shape, sensing.lens.is_fisheye, sensing.lens.distortion[0]) == ((48, 64), True, 0.01)


def test_incomplete_calibration_is_rejected_with_the_missing_field(image_directory):
    calibration_path = image_directory.with_name("ost.yaml")
    calibration_path.write_text("fx: 3")
    with pytest.raises(InputError, match="has no 'cx'"):
        open_input(image_directory, InputOptions(calibration=calibration_path))
