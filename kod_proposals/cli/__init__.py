"""The `kod` command line: argument parsing and printing only."""
