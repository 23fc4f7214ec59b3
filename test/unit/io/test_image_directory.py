"""Reading image directories and single image files."""

import cv2
import numpy as np
import pillow_heif
import pytest
from helpers.recordings import SAMPLE_IMAGES, assert_images_equal, read_frames
from PIL import ExifTags, Image

from kod_proposals.codecs.image import encode_image


def write_image(path, pixels):
    path.write_bytes(encode_image(pixels, path.suffix.lower()))


def make_depth_image(value):
    return np.full(SAMPLE_IMAGES[0].shape[:2], value, np.uint16)


@pytest.fixture
def tum_directory(tmp_path):
    """A TUM RGB-D directory without a calibration. Depth is stamped 20 ms after colour."""
    (tmp_path / "rgb").mkdir()
    (tmp_path / "depth").mkdir()
    lines_by_file = {"rgb.txt": ["# color images\n"], "depth.txt": [], "groundtruth.txt": []}
    for index, image in enumerate(SAMPLE_IMAGES):
        write_image(tmp_path / f"rgb/{index}.png", image)
        write_image(tmp_path / f"depth/{index}.png", make_depth_image(5000 + 500 * index))
        lines_by_file["rgb.txt"].append(f"1305031102.{index}0 rgb/{index}.png\n")
        lines_by_file["depth.txt"].append(f"1305031102.{index}2 depth/{index}.png\n")
        lines_by_file["groundtruth.txt"].append(f"1305031102.{index} {index} 0 0 0 0 0 1\n")
    for name, lines in lines_by_file.items():
        (tmp_path / name).write_text("".join(lines))
    return tmp_path


def test_mixed_formats_are_read_in_natural_order_and_invalid_files_are_skipped(tmp_path):
    grey = cv2.cvtColor(SAMPLE_IMAGES[1], cv2.COLOR_BGR2GRAY)
    write_image(tmp_path / "1.png", SAMPLE_IMAGES[0])
    write_image(tmp_path / "2.PNG", grey)
    write_image(tmp_path / "9.tiff", SAMPLE_IMAGES[2].astype(np.uint16) * 257)
    write_image(tmp_path / "10.png", cv2.cvtColor(SAMPLE_IMAGES[3], cv2.COLOR_BGR2BGRA))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # To be rotated clockwise for display.
    Image.fromarray(np.rot90(SAMPLE_IMAGES[4][..., ::-1])).save(tmp_path / "11.png", exif=exif)
    write_image(tmp_path / "icon.png", grey[:8, :8])
    for name in ("notes.txt", "._1.png", "broken.jpg"):
        (tmp_path / name).write_text("not an image")
    expected = [SAMPLE_IMAGES[0], cv2.cvtColor(grey, cv2.COLOR_GRAY2BGR), *SAMPLE_IMAGES[2:5]]
    assert_images_equal(read_frames(tmp_path), expected)


def test_unix_times_in_file_names_become_stamps(tmp_path):
    for name, image in zip(("1700000000.25", "1700000000.5", "1700000001.0"), SAMPLE_IMAGES, strict=False):
        write_image(tmp_path / f"{name}.png", image)
    assert [shot.stamp % 10**10 for shot in read_frames(tmp_path)] == [250_000_000, 500_000_000, 10**9]


def test_depth_images_and_masks_are_excluded_with_a_warning(tmp_path, caplog):
    for index, image in enumerate(SAMPLE_IMAGES):
        write_image(tmp_path / f"frame-{index}.color.png", image)
        write_image(tmp_path / f"frame-{index}.depth.png", make_depth_image(900 + index))
    write_image(tmp_path / "frame-9.depth.png", make_depth_image(900))
    write_image(tmp_path / "frame-0_mask.png", SAMPLE_IMAGES[0][..., 0])
    (tmp_path / "frame-7.dng").touch()
    assert_images_equal(read_frames(tmp_path))
    assert "left out 8 depth images or masks" in caplog.text
    assert "frame-7.dng" in caplog.text


def test_tum_directory_without_a_calibration_gives_its_images(tum_directory):
    assert_images_equal(read_frames(tum_directory))


def test_tum_directory_with_a_calibration_gives_depth_and_poses(tum_directory):
    (tum_directory / "camera.json").write_text('{"fx": 130, "fy": 130, "cx": 80, "cy": 60}')
    shot = read_frames(tum_directory)[3]
    assert shot.stamp == 1305031102_300_000_000
    assert shot.sensing.pose.matrix[0, 3] == 3
    assert shot.sensing.depth[0, 0] == pytest.approx(1.3)


def test_heic_and_avif_are_read(tmp_path):
    pillow_heif.register_heif_opener()
    images = SAMPLE_IMAGES[:2]
    for name, image in zip(("1.HEIC", "2.avif"), images, strict=True):
        Image.fromarray(image[..., ::-1]).save(tmp_path / name, quality=90)
    for shot, image in zip(read_frames(tmp_path), images, strict=True):
        assert np.abs(shot.image - image.astype(float)).mean() < 4


@pytest.mark.parametrize("extension", ["tiff", "gif", "png", "webp"])
def test_every_page_is_a_frame(tmp_path, extension):
    path = tmp_path / f"pages.{extension}"
    red_levels = [0, 40, 80, 120]
    pages = [Image.new("RGB", (32, 24), (red, 0, 9)) for red in red_levels]
    pages[0].save(path, save_all=True, append_images=pages[1:], lossless=True)
    assert [shot.image[0, 0].tolist() for shot in read_frames(path)] == [[9, 0, red] for red in red_levels]
