"""Plays a bag through the nodes in simulated time, exports their results, and exits."""

from kod_proposals.launching.actions import declare_argument, declare_common_arguments, make_start_action
from kod_proposals.launching.plan import plan_replay_launch
from launch import LaunchDescription


def generate_launch_description():
    """Declare the arguments, and start the planned processes."""
    return LaunchDescription(
        [
            declare_argument("bag", None, "A bag, a video or a directory of images."),
            declare_argument("out", "out", "The output directory."),
            declare_argument("topic", "", "The bag's image topics, comma-separated, if it has several."),
            *declare_common_arguments(),
            make_start_action(plan_replay_launch),
        ]
    )
