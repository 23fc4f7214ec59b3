"""Sample images, and functions that write and read recordings of them."""

from helpers.synthetic_images import draw_ellipses, make_background
from kod_proposals.io.inputs import open_input
from kod_proposals.io.recording import InputOptions
from kod_proposals.io.video_writer import VideoWriter

VIDEO_RATE_HZ = 5
SAMPLE_IMAGES = [draw_ellipses(make_background(160, 120, seed), [(20 + 5 * seed, 30, 40, 30)]) for seed in range(6)]


def read_frames(path, **input_options):
    """Return all input frames of the recording at `path`."""
    return list(open_input(path, InputOptions(**input_options)).shots)


def assert_images_equal(shots, images=SAMPLE_IMAGES):
    """Assert that the input frames `shots` have exactly the pixels of `images`."""
    assert len(shots) == len(images)
    assert all((shot.image == image).all() for shot, image in zip(shots, images, strict=True))


def write_video(path, images):
    """Write `images` as a video at `VIDEO_RATE_HZ`, and return `path`."""
    with VideoWriter(path) as writer:
        for frame_number, image in enumerate(images):
            writer.write(image, frame_number / VIDEO_RATE_HZ)
    return path
