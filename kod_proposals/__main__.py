"""Runs the `kod` command as `python -m kod_proposals`."""

from kod_proposals.cli.main import main

main()
