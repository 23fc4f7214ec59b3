"""Sample boxes, and a COCO file that contains them."""

import json

FIRST_BOX = [10, 20, 30, 40]
SECOND_BOX = [100, 50, 20, 20]
BACKGROUND_BOX = [200, 200, 20, 20]


def write_coco_labels(directory, encoding):
    """Write labels for frame 4, with two tracked boxes and a crowd region, in the text `encoding`. Return the path."""
    annotations = [
        {"image_id": 9, "bbox": FIRST_BOX, "track_id": 1},
        {"image_id": 9, "bbox": SECOND_BOX, "track_id": 2},
        {"image_id": 9, "bbox": BACKGROUND_BOX, "iscrowd": 1},
    ]
    content = {"images": [{"id": 9, "file_name": "C:\\küche\\000004.jpg"}], "annotations": annotations}
    path = directory / "labels.json"
    path.write_text(json.dumps(content, ensure_ascii=False), encoding)
    return path
