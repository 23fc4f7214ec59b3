"""The label readers, on each supported format and layout."""

import itertools
import json

import numpy as np
import pytest
from helpers.label_files import BACKGROUND_BOX, FIRST_BOX, SECOND_BOX, write_coco_labels
from PIL import Image
from pycocotools.mask import encode as encode_rle

from kod_proposals.codecs.image import encode_image
from kod_proposals.datasets.image_sets import read_image_set
from kod_proposals.datasets.labels import read_key_frame_labels, read_labels, read_object_names
from kod_proposals.errors import InputError


def write_label_image(directory, _):
    image = np.zeros((120, 160), np.uint16)
    image[20:60, 10:40] = 1
    image[50:70, 100:120] = 2
    image[:3, :3] = 300  # Too small to be evaluated.
    (directory / "000004.png").write_bytes(encode_image(image, ".png"))
    return directory


def write_voc_labels(directory, encoding):
    corners = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}.0</ymax>"
    items = [
        f"<object><name> {object_id} </name><bndbox>{corners.format(x + 1, y + 1, x + w, y + h)}</bndbox></object>"
        for object_id, (x, y, w, h) in ((1, FIRST_BOX), (2, SECOND_BOX))
    ]
    (directory / "000004.xml").write_text(f"<annotation>{''.join(items)}</annotation>", encoding)
    return directory


def write_cvat_image_labels(directory, encoding):
    (directory / "annotations.xml").write_text(
        '<annotations><image name="a/000004.png" width="160" height="120">'
        '<polygon label="1" points="10,20;40,20;40,60"/>'
        '<mask label="2" left="100" top="50" width="20" height="20" rle="1, 399"/></image></annotations>',
        encoding,
    )
    return directory


def write_cvat_video_labels(directory, encoding):
    box_template = '<box frame="{}" outside="{}" xtl="{}" ytl="{}" xbr="{}" ybr="{}"/>'
    outside_box = box_template.format(5, 1, 0, 0, 50, 50)
    tracks = [
        f'<track id="{object_id}" label="cup">{box_template.format(4, 0, x, y, x + w, y + h)}{outside_box}</track>'
        for object_id, (x, y, w, h) in ((1, FIRST_BOX), (2, SECOND_BOX))
    ]
    (directory / "annotations.xml").write_text(f"<annotations>{''.join(tracks)}</annotations>", encoding)
    return directory / "annotations.xml"


def write_mot_labels(directory, encoding):
    (directory / "gt.txt").write_text(
        "5,1,11,21,30,40,1,-1,-1\r\n5; 2; 101; 51; 20; 20\r\n5,3,1,1,50,50,0\r\n\r\n", encoding
    )
    return directory / "gt.txt"


LABEL_WRITERS = [
    write_label_image,
    write_coco_labels,
    write_voc_labels,
    write_cvat_image_labels,
    write_cvat_video_labels,
    write_mot_labels,
]
WRITERS_AND_ENCODINGS = [
    *itertools.product(LABEL_WRITERS, ["utf-8", "utf-8-sig"]),
    *((write_labels, "utf-16") for write_labels in LABEL_WRITERS if write_labels is not write_mot_labels),
]


@pytest.mark.parametrize(("write_labels", "encoding"), WRITERS_AND_ENCODINGS)
def test_all_label_formats_give_the_same_objects(tmp_path, write_labels, encoding):
    ((frame, labels),) = read_key_frame_labels(write_labels(tmp_path, encoding)).items()
    assert frame == 4
    assert labels.names == ["1", "2"]
    assert labels.boxes.tolist() == [FIRST_BOX, SECOND_BOX]


def test_mot_text_in_utf_16_is_rejected(tmp_path):
    with pytest.raises(InputError, match="utf-8"):
        read_key_frame_labels(write_mot_labels(tmp_path, "utf-16"))


@pytest.mark.parametrize("write_labels", LABEL_WRITERS)
def test_corrupted_labels_are_read_or_named_in_the_error(tmp_path, write_labels):
    labels_path = write_labels(tmp_path, "utf-8")
    file_path = next(tmp_path.iterdir())
    original_bytes = np.fromfile(file_path, np.uint8)
    rng = np.random.default_rng(0)
    error_messages = []
    for _ in range(150):
        corrupted_bytes = original_bytes.copy()
        corrupted_bytes[rng.integers(len(original_bytes), size=2)] = rng.choice(list(b'0-9e.,"[]{}<>x\n'), 2)
        corrupted_bytes.tofile(file_path)
        try:
            read_key_frame_labels(labels_path)
        except InputError as error:
            error_messages.append(str(error))
    assert error_messages
    assert all(str(tmp_path) in message for message in error_messages)


@pytest.mark.parametrize(("text", "expected_message"), [('1,1,"1,101",51,20,20', "'1,101'"), ("", "no rows")])
def test_mot_text_that_could_be_misread_is_rejected(tmp_path, text, expected_message):
    (tmp_path / "gt.txt").write_text(text)
    with pytest.raises(InputError, match=expected_message):
        read_key_frame_labels(tmp_path / "gt.txt")


def test_a_box_that_is_not_a_number_is_rejected(tmp_path):
    (tmp_path / "gt.txt").write_text("1,1,nan,21,30,40")
    with pytest.raises(InputError, match="not finite"):
        read_key_frame_labels(tmp_path / "gt.txt")


LABEL_IMAGE = np.zeros((120, 160), np.uint8)
LABEL_IMAGE[20:60, 10:40] = 1
LABEL_IMAGE[50:70, 100:120] = 2


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else encode_image(content, path.suffix))


@pytest.mark.parametrize("relative_path", ["", "annotations/instances_default.json"])
def test_masks_in_a_cvat_coco_export_are_not_crowds(tmp_path, relative_path):
    compressed_rle = encode_rle(np.asfortranarray(LABEL_IMAGE == 1))
    uncompressed_rle = {"size": [120, 160], "counts": [12050, *[20, 100] * 19, 20, 4850]}
    items = [
        {"segmentation": compressed_rle | {"counts": compressed_rle["counts"].decode()}, "bbox": FIRST_BOX},
        {"segmentation": uncompressed_rle},
        {"iscrowd": 0, "bbox": BACKGROUND_BOX},
    ]
    items = [{"image_id": 1, "iscrowd": 1, "attributes": {"occluded": False}} | item for item in items]
    content = {"images": [{"id": 1, "file_name": "a.png"}], "annotations": items}
    write_file(tmp_path / "annotations/instances_default.json", json.dumps(content))
    write_file(tmp_path / "images/default/a.png", LABEL_IMAGE)
    ((image_path, labels),) = read_image_set(tmp_path / relative_path)
    assert image_path.name == "a.png"
    assert labels.boxes.tolist() == [FIRST_BOX, SECOND_BOX, BACKGROUND_BOX]
    assert labels.is_evaluated.all()
    assert (labels.rasterise_masks((120, 160)) == LABEL_IMAGE).all()


@pytest.mark.parametrize(
    ("label_directory", "image_directory", "relative_path"),
    [
        ("labels", "images", ""),
        ("labels", "images", "labels"),
        ("labels/val", "images/val", ""),
        ("labels/val", "images/val", "labels/val"),
        ("obj_train_data", "obj_train_data", ""),
        ("", "", ""),
    ],
)
def test_yolo_labels_are_found_and_validated_in_every_layout(tmp_path, label_directory, image_directory, relative_path):
    write_file(
        tmp_path / label_directory / "a.txt",
        f"3 0.15625 {1 / 3} 0.1875 {1 / 3}\r\n\n7 0.625 {5 / 12} 0.75 {5 / 12} 0.75 {7 / 12}",
    )
    write_file(tmp_path / label_directory / "classes.txt", "cup")
    write_file(tmp_path / image_directory / "a.png", LABEL_IMAGE)
    ((_, labels),) = read_image_set(tmp_path / relative_path)
    assert labels.names == ["3", "7"]
    assert np.allclose(labels.boxes, [FIRST_BOX, SECOND_BOX])
    write_file(tmp_path / label_directory / "a.txt", "3 10 20 30 40")
    with pytest.raises(InputError, match="line 1"):
        read_labels(tmp_path / relative_path)


@pytest.mark.parametrize("mode", ["L", "P", "RGB"])
def test_the_voc_outline_is_not_an_object(tmp_path, mode):
    outlined = np.zeros_like(LABEL_IMAGE)
    outlined[16:64, 6:44] = outlined[46:74, 96:124] = 255
    image = Image.fromarray(np.where(LABEL_IMAGE, LABEL_IMAGE, outlined))
    if mode != "L":
        image.putpalette([0, 0, 0, 0, 0, 128, 0, 128, 0, *[0] * 756, 224, 224, 192])
    image.convert(mode).save(tmp_path / "a.png")
    assert read_labels(tmp_path)["a"].boxes.tolist() == [FIRST_BOX, SECOND_BOX]


@pytest.mark.parametrize(
    ("values", "expected_boxes"), [([0, 7, 255], [FIRST_BOX, SECOND_BOX]), ([0, 255, 0], [FIRST_BOX])]
)
def test_the_value_255_can_be_an_object(tmp_path, values, expected_boxes):
    write_file(tmp_path / "a.png", np.array(values, np.uint8)[LABEL_IMAGE])
    assert read_labels(tmp_path)["a"].boxes.tolist() == expected_boxes


@pytest.mark.parametrize("side", [9000, 14000])
def test_a_huge_label_image_is_rejected_by_its_header(tmp_path, side):
    Image.new("1", (side, side)).save(tmp_path / "a.png", compress_level=1)
    with pytest.raises(InputError, match=r"a\.png.* pixels"):
        read_labels(tmp_path)


@pytest.mark.parametrize("text", ['{"1": "mug",}', '["mug"]', '{"1": null}'])
def test_a_malformed_objects_json_is_named_in_the_error(tmp_path, text):
    write_file(tmp_path / "objects.json", text)
    with pytest.raises(InputError, match=r"objects\.json"):
        read_object_names(tmp_path)
