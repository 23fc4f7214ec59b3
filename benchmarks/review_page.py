"""The review page's server on large stores."""

import time
from contextlib import closing

from commands import fill_store
from common import BenchmarkContext, print_row

from kod_proposals.inventory.inventory import Inventory
from kod_proposals.inventory.records import Answer
from kod_proposals.review.app import make_app

URL_TOKEN = "key"


def measure_request_times_s(client, ids):
    """Return the CPU time of typical requests, by name. A request with form data is a POST."""
    requests = {
        "first page": ("", None),
        "last page": (f"?page={len(ids)}", None),
        "search": (f"?name=thing+{ids[-1]}", None),
        "duplicates": ("duplicates", None),
        "rename 60": ("do/rename", {"id": ids[:60], "name": "mug"}),
        "undo": ("do/undo", {}),
    }
    times_s = {}
    for name, (path, form) in requests.items():
        method = "GET" if form is None else "POST"
        start_s = time.process_time()
        response = client.open(f"/{URL_TOKEN}/{path}", method=method, data=form, headers={"Origin": "http://localhost"})
        times_s[name] = time.process_time() - start_s
        assert response.status_code == 200, f"{method} {path} returned {response.status_code}"
    return times_s


def benchmark_large_stores(context: BenchmarkContext):
    """Print the CPU time of typical requests on large stores of named objects."""
    image = next(context.read_frames("office")).image
    for object_count in (10_000, 100_000):
        store_path = context.scratch_directory / f"{object_count}.store"
        fill_store(store_path, image, object_count)
        with closing(Inventory(store_path)) as inventory:
            ids = [record.id for record in inventory.ranking()]
            with inventory.open_transaction():
                for candidate_id in ids[1:]:
                    inventory.answer(candidate_id, Answer(f"thing {candidate_id}", 0.9))
            times_s = measure_request_times_s(make_app(inventory, store_path, URL_TOKEN).test_client(), ids)
        print_row(f"{object_count} named objects", *(f"{name} {time_s:.2f} s" for name, time_s in times_s.items()))
