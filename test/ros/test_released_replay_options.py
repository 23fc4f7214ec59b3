"""The `replay` command, which needs ROS, still has the options of version 0.1.0."""

from kod_proposals.nodes.replay_node import replay

RELEASED_OPTIONS = "-o --output --preset --topic --depth --poses --calibration --store --nodes --clock --attach"


def test_replay_has_its_released_options():
    option_names = {name for parameter in replay.params for name in parameter.opts}
    assert option_names >= set(RELEASED_OPTIONS.split())
