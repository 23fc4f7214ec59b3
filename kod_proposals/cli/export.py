"""`kod export`: writes objects as COCO, CSV or MCAP."""

from pathlib import Path

import click

from kod_proposals.cli import options
from kod_proposals.errors import InputError, to_printable_line


@click.command()
@click.argument("source_path", type=options.EXISTING_PATH_TYPE, metavar="STORE|DIR")
@click.option("--coco", "coco_path", type=options.PATH_TYPE, metavar="DIR", help="The crops, with masks and names.")
@click.option("--csv", "csv_path", type=options.PATH_TYPE, metavar="FILE", help="One row for each object.")
@click.option("--mcap", "mcap_path", type=options.PATH_TYPE, metavar="FILE", help="A bag for Foxglove and RViz.")
@click.option("--min-score", default=0.0, type=click.FloatRange(0, 1), help="Omit the objects below this score.")
@click.option("--named", "named_only", is_flag=True, help="Omit the objects without a name.")
@click.option("--allow-people", is_flag=True, help="Write images without checking them for people.")
def export(
    source_path: Path,
    coco_path: Path | None,
    csv_path: Path | None,
    mcap_path: Path | None,
    min_score: float,
    named_only: bool,
    allow_people: bool,
) -> None:
    """Export the objects of a store, or of a run's output directory, for other tools."""
    from kod_proposals.export.coco import write_coco
    from kod_proposals.export.csv_table import write_csv_table
    from kod_proposals.export.mcap_bag import write_mcap_bag
    from kod_proposals.export.sources import open_export_source

    output_paths = [path for path in (coco_path, csv_path, mcap_path) if path]
    if not output_paths:
        raise InputError("at least one output is required: --coco DIR, --csv FILE or --mcap FILE")
    with open_export_source(source_path, allow_people) as source:
        records = [record for record in source.read_objects() if record["score"] >= min_score]
        if named_only:
            records = [record for record in records if record["name"]]
        if csv_path:
            write_csv_table(csv_path, records)
        if coco_path:
            write_coco(coco_path, records, source)
        if mcap_path:
            write_mcap_bag(mcap_path, records, source)
    click.echo(to_printable_line(f"{len(records)} objects: {', '.join(map(str, output_paths))}"))
