"""The accuracy of the local recogniser, and of the names that are propagated to twins."""

import json
import random
import time
from collections import Counter
from contextlib import closing

import numpy as np
import torch
from common import ROOM_NAMES, BenchmarkContext, make_view, print_row, run_kod

from kod_proposals.codecs.image import read_image
from kod_proposals.inventory.inventory import Inventory
from kod_proposals.inventory.records import Answer
from kod_proposals.observation.views import compute_crop_box
from kod_proposals.parameters import ConsolidatorParameters, RecogniserParameters
from kod_proposals.recognition.factory import open_recogniser

SAMPLE_COUNT = 200
MAX_SAMPLES_PER_CLASS = 15
MIN_BOX_SIDE_PX = 24
MIN_LARGE_BOX_SIDE_PX = 64
NO_ANSWER = Answer("", 0)
# COCO's small household classes, each with the other names in the household vocabulary that are correct for it.
CLASS_SYNONYMS = {
    "bottle": ["pill bottle", "spray bottle", "soap dispenser"],
    "cell phone": ["mobile phone"],
    "donut": ["doughnut"],
    "hair drier": ["hair dryer"],
    "mouse": ["computer mouse"],
    "remote": ["remote control", "game controller"],
    **{name: [] for name in ("wine glass", "cup", "fork", "knife", "spoon", "bowl", "banana", "apple", "orange")},
    **{name: [] for name in ("laptop", "keyboard", "toaster", "book", "clock", "vase", "scissors", "teddy bear")},
    **{name: [] for name in ("toothbrush", "potted plant", "backpack", "handbag")},
}


def sample_household_views(coco_directory):
    """Yield (view, correct names) for a seeded sample of labelled boxes, cropped as the pipeline crops."""
    content = json.loads((coco_directory / "instances.json").read_bytes())
    image_paths = {image["id"]: coco_directory / "images" / image["file_name"] for image in content["images"]}
    class_names = {category["id"]: category["name"] for category in content["categories"]}
    sample_counts: Counter[str] = Counter()
    for annotation in random.Random(0).sample(content["annotations"], len(content["annotations"])):
        name = class_names[annotation["category_id"]]
        box = annotation["bbox"]
        is_eligible = name in CLASS_SYNONYMS and not annotation.get("iscrowd") and min(box[2:]) >= MIN_BOX_SIDE_PX
        if is_eligible and sample_counts[name] < MAX_SAMPLES_PER_CLASS and sample_counts.total() < SAMPLE_COUNT:
            sample_counts[name] += 1
            image = read_image(image_paths[annotation["image_id"]])
            crop_box = compute_crop_box(np.array(box), ConsolidatorParameters.crop_margin, image.shape)
            yield make_view(image, box, crop_box), [name, *CLASS_SYNONYMS[name]]


def benchmark_local_model(context: BenchmarkContext):
    """Print the local recogniser's CPU time, and its accuracy on COCO's household objects."""
    torch.set_num_threads(1)
    views, correct_names = zip(*sample_household_views(context.data_directory / "images/coco-train"), strict=True)
    parameters = RecogniserParameters(method="local")
    start_s = time.process_time()
    recogniser = open_recogniser(parameters)
    print_row("start", f"{time.process_time() - start_s:.0f} s of CPU")
    start_s = time.process_time()
    answers = [recogniser.recognise(view) or NO_ANSWER for view in views]
    print_row(f"a query, of {len(views)}", f"{(time.process_time() - start_s) / len(views):.2f} s of CPU")

    is_correct = np.array([answer.name in names for answer, names in zip(answers, correct_names, strict=True)])
    is_confident = np.array([answer.confidence >= parameters.min_confidence for answer in answers])
    is_large = np.array([min(view.box[2:]) >= MIN_LARGE_BOX_SIDE_PX for view in views])
    subsets = {
        f"all {len(views)}": np.ones(len(views), bool),
        f"the {is_large.sum()} of {MIN_LARGE_BOX_SIDE_PX} pixels or more": is_large,
    }
    for name, is_selected in subsets.items():
        print_row(
            name,
            f"first choice right {is_correct[is_selected].mean():.2f}, named {is_confident[is_selected].mean():.2f}, "
            f"names right {is_correct[is_selected & is_confident].mean():.2f}",
        )


def benchmark_twins(context: BenchmarkContext):
    """Answer each query with the labelled name, and print the names that twins receive without a query."""
    for room in ROOM_NAMES:
        store_path = context.scratch_directory / f"{room}.store"
        output_directory = context.scratch_directory / room
        run_kod("run", context.get_video_path(room), "-o", output_directory, "--store", store_path)
        evaluation = context.evaluate_run(output_directory, room)
        object_names = json.loads(context.get_video_path(room).with_name("objects.json").read_bytes())
        matches = zip(evaluation.matches, evaluation.matched_objects, strict=True)
        true_names = {candidate_id: object_names[object_id] for candidate_id, object_id in matches if object_id}
        with closing(Inventory(store_path)) as inventory:
            queried_ids = set()
            while query := inventory.take_query(twins=True):
                queried_ids.add(query.id)
                answer = Answer(true_names[query.id], 0.9) if query.id in true_names else None
                inventory.answer(query.id, answer, query.view.key)
            twin_descriptions = [
                f"{true_names.get(record.id, 'unlabelled')} as {record.answer.name}"
                for record in inventory.ranking()
                if record.answer and record.id not in queried_ids
            ]
        counts = f"{len(queried_ids)} asked, {len(twin_descriptions)} named as twins:"
        print_row(room, counts, ", ".join(twin_descriptions))
