"""The HTML report: one page without scripts or network resources. `kod review` reuses its templates."""

from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from jinja2 import Environment, FileSystemLoader

from kod_proposals.core.atomic_write import write_atomically
from kod_proposals.inventory.records import Trajectory
from kod_proposals.visualisation.top_down_map import JsonMapping, build_top_down_map

REPORT_FILE_SIGNATURE = '<meta name="generator" content="kod_proposals">'
TEMPLATES_DIRECTORY = Path(__file__).parent / "templates"


def make_template_environment(*extra_directories: Path) -> Environment:
    """Return an autoescaping Jinja environment that loads the report's templates and those in `extra_directories`."""
    loader = FileSystemLoader([TEMPLATES_DIRECTORY, *extra_directories])
    environment = Environment(loader=loader, autoescape=True, trim_blocks=True)
    environment.filters["format_time"] = _format_time
    return environment


def write_report(
    path: Path,
    title: str,
    candidates: Sequence[JsonMapping],
    trajectories: Sequence[Trajectory] = (),
    changes: Sequence[JsonMapping] = (),
    **evaluation: object,
) -> None:
    """Write the report for the entries of candidates.json and changes.json.

    `kod eval` passes these template variables in `evaluation`: `metrics`, `plots` (file names), `outcomes` (one for
    each candidate), `missed_objects`, and `run_url` (the relative URL of the run's directory).
    """
    template = make_template_environment().get_template("report.html")
    page = template.render(
        title=title,
        candidates=candidates,
        changes=changes,
        top_down_map=build_top_down_map(candidates, trajectories, changes),
        frame_count=1 + max((candidate["seen"][-1][1] for candidate in candidates), default=0),
        **evaluation,
    )
    with write_atomically(path, REPORT_FILE_SIGNATURE) as staged_path:
        staged_path.write_text(page, "utf-8", "replace")


def _format_time(unix_time_s: float) -> str:
    return datetime.fromtimestamp(unix_time_s).strftime("%Y-%m-%d %H:%M")
