"""Runs the benchmarks. Each prints its times beside its peer's from the same run."""

import argparse
import tempfile
from pathlib import Path

import accuracy
import commands
import cv2
import end_to_end
import long_runs
import mapping
import networks
import privacy
import proposers
import recognisers
import review_page
import tracking
from common import BenchmarkContext

SECTIONS = {
    "runs": end_to_end.benchmark_speed,
    "sizes": end_to_end.benchmark_sizes_and_startup,
    "proposers": proposers.benchmark_learned_and_saliency,
    "network": networks.benchmark_key_frames,
    "learning": networks.benchmark_site_adaptation,
    "transfer": proposers.benchmark_transfer,
    "site": proposers.benchmark_transfer_within_site,
    "tracker": tracking.benchmark_tracker,
    "parked": tracking.benchmark_static_camera,
    "people": privacy.benchmark_person_detection,
    "paths": commands.benchmark_commands,
    "large": commands.benchmark_large_stores,
    "accuracy": accuracy.benchmark_presets,
    "copies": accuracy.benchmark_copies,
    "map": mapping.benchmark_locations,
    "ablations": accuracy.benchmark_ablations,
    "store": long_runs.benchmark_stores,
    "year": long_runs.benchmark_year_of_visits,
    "walks": long_runs.benchmark_repeated_runs,
    "scenes": long_runs.benchmark_novel_scenes,
    "live": long_runs.benchmark_live_nodes,
    "recogniser": recognisers.benchmark_local_model,
    "review": review_page.benchmark_large_stores,
    "twins": recognisers.benchmark_twins,
}


def main():
    """Run the sections that the command line names, or all of them. Each gets an empty scratch directory."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("sections", nargs="*", help=" ".join(SECTIONS))
    parser.add_argument("--peers", type=Path, required=True, help="a Python with OpenCV's contrib build")
    parser.add_argument("--release", type=Path, help="a checkout of the last release, to time beside this one")
    parser.add_argument("--detector", type=Path, action="append", default=[], help="a 640x480 ONNX network to time")
    arguments = parser.parse_args()
    cv2.setNumThreads(1)
    for name in arguments.sections or SECTIONS:
        print(f"\n== {name}", flush=True)
        with tempfile.TemporaryDirectory() as scratch_directory:
            context = BenchmarkContext(
                data_directory=arguments.data.resolve(),
                peer_python=arguments.peers,
                scratch_directory=Path(scratch_directory),
                release_checkout=arguments.release,
                detector_paths=tuple(arguments.detector),
            )
            SECTIONS[name](context)


if __name__ == "__main__":
    main()
