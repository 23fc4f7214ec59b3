"""Prints docs/parameters.md, from the declarations in kod_proposals/parameters.py."""

from dataclasses import fields

from kod_proposals.parameters import RecogniserParameters, describe_allowed_values
from kod_proposals.presets import load_parameters

INTRODUCTION = """# Parameters

<!-- Made by `.venv/bin/python tools/parameter_page.py > docs/parameters.md` from kod_proposals/parameters.py. -->

Change one with `--set NAME=VALUE`, as `tracker.threads=1` or just `threads=1`. For several, copy `config/default.yaml`
and pass it to `--preset`, or to a launch file as `preset:=FILE`. Each node has its stage's parameters. They can change
while it runs, except those marked *fixed*. The [recogniser's](#recogniser) are set separately."""

RECOGNISER_INTRODUCTION = """\
The recogniser is not a stage, so presets and `--set` do not apply to it. These are the ROS parameters of the
[`recogniser` node](nodes.md#recogniser), and all are *fixed*. `kod recognise` takes them as options, such as
`--min-confidence`, except `pause`; there, `--http URL`, `--openai URL` or `--local` sets `method` and `url`."""


def format_value(value):
    if value == "":
        return "empty"
    return f"`{str(value).lower()}`" if isinstance(value, bool) else f"`{value}`"


def format_allowed_values(declaration):
    suffix = ", *fixed*" if declaration.metadata.get("fixed") else ""
    return describe_allowed_values(declaration) + suffix


def make_row(declaration, paper_section=None):
    """Return a parameter's cells by column title. The preset's cell is empty if it has the default."""
    row = {"Name": f"`{declaration.name}`", "Default": format_value(declaration.default)}
    if paper_section is not None:
        paper_value = getattr(paper_section, declaration.name)
        row["`paper` preset"] = "" if paper_value == declaration.default else format_value(paper_value)
    row["Values"] = format_allowed_values(declaration)
    row["Meaning"] = declaration.metadata["help"]
    return row


def print_table(rows):
    column_titles = list(rows[0])
    print(f"| {' | '.join(column_titles)} |")
    print("|---" * len(column_titles) + "|")
    for row in rows:
        print(f"| {' | '.join(row.values())} |")


def main():
    print(INTRODUCTION)
    for stage, paper_section in vars(load_parameters("paper")).items():
        print(f"\n## {stage}\n")
        print_table([make_row(declaration, paper_section) for declaration in fields(paper_section)])
    print(f"\n## recogniser\n\n{RECOGNISER_INTRODUCTION}\n")
    print_table([make_row(declaration) for declaration in fields(RecogniserParameters)])


if __name__ == "__main__":
    main()
