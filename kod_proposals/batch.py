"""Runs many jobs through joblib: on the local cores, or on any joblib backend, such as Dask."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import joblib

from kod_proposals.core.paths import expand_user_path
from kod_proposals.core.shutdown import StopToken
from kod_proposals.errors import USER_FACING_ERRORS, InputError
from kod_proposals.inventory.inventory import Inventory
from kod_proposals.io.recording import InputOptions
from kod_proposals.parameters import Parameters
from kod_proposals.running import Job


class JobOutcome(NamedTuple):
    """What happened to one job of a batch."""

    job: Job
    has_result: bool  # Whether its output directory holds results, from this batch or an earlier one.
    message: str  # One line: the summary or the error.


def plan_jobs(
    sources: Sequence[Path], output_directory: Path, parameters: Parameters, input_options: InputOptions
) -> list[Job]:
    """Return one job for each distinct source.

    Its output is the source's path relative to the sources' common parent, so equal file names do not collide.
    """
    paths = list(dict.fromkeys(Path(os.path.normpath(source.absolute())) for source in sources))
    common_parent = os.path.commonpath([path.parent for path in paths])
    output_root = output_directory.absolute()
    return [Job(path, output_root / path.relative_to(common_parent), parameters, input_options) for path in paths]


def run_jobs(jobs: Sequence[Job], workers: int, stop: StopToken | None = None) -> Iterator[JobOutcome]:
    """Run `jobs` in `workers` processes, and yield their outcomes in order. Jobs with current results are skipped.

    Jobs that use a store require a single worker.
    """
    if any(job.parameters.consolidator.store for job in jobs):
        if joblib.effective_n_jobs(workers) > 1:
            raise InputError(f"inputs that share a store must run sequentially: use one worker, not workers={workers}")
    elif workers != 1:
        jobs = [job.to_single_threaded() for job in jobs]
    tasks = (joblib.delayed(_try_job)(job, stop) for job in jobs)
    results = joblib.Parallel(workers, return_as="generator", batch_size=1)(tasks)
    return (JobOutcome(job, *result) for job, result in zip(jobs, results, strict=True))


def _try_job(job: Job, stop: StopToken | None) -> tuple[bool, str]:
    """Run `job` unless it is done, and return the `has_result` and the `message` of its outcome."""
    if stop:
        stop.install_worker_signal_handlers()
        if stop.is_requested():
            return False, "not begun"
    try:
        if _is_done(job):
            return True, "already done"
        return True, job.run(stop).format_summary()
    except USER_FACING_ERRORS as error:
        return False, str(error)
    except Exception as error:  # A bug that one input triggers must not abort the other jobs.
        return False, repr(error)


def _is_done(job: Job) -> bool:
    try:
        results = json.loads((job.output / "candidates.json").read_bytes())
        return results["job"] == job.compute_fingerprint() and not _is_missing_from_store(job)
    except (OSError, ValueError, KeyError, TypeError):
        return False


def _is_missing_from_store(job: Job) -> bool:
    """Return whether `job` uses a store that has no run of its input."""
    store_path = job.parameters.consolidator.store
    if not store_path:
        return False
    with closing(Inventory(expand_user_path(store_path), read_only=True)) as inventory:
        return all(run.source != job.source_name for run in inventory.runs())
