"""Starts the nodes on a robot's cameras. For several cameras, give comma-separated lists of topics."""

from kod_proposals.launching.actions import declare_argument, declare_common_arguments, make_start_action
from kod_proposals.launching.plan import IMAGE_TRANSPORTS, plan_camera_launch
from launch import LaunchDescription


def generate_launch_description():
    """Declare the arguments, and start the planned processes."""
    return LaunchDescription(
        [
            declare_argument("image", "/image", "Each camera's image topic."),
            declare_argument(
                "transport", "raw", "The transport of the image topics.", choices=["raw", *IMAGE_TRANSPORTS]
            ),
            declare_argument("camera_info", "", "Each camera's calibration topic. Default: beside its image topic."),
            declare_argument("depth", "", "Each camera's depth topic, aligned with its images."),
            declare_argument("cameras", "", "The cameras' names. Default: derived from the image topics."),
            declare_argument("pose", "", "An odometry or pose topic, for a robot whose pose is not on tf."),
            declare_argument("export_folder", "", "The directory under which the export service may write."),
            declare_argument("recogniser", "", "The recogniser to start: http, openai or local. Default: none."),
            declare_argument("recogniser_url", "", "The recogniser's URL."),
            declare_argument("recogniser_model", "", "The recogniser's model."),
            declare_argument("recogniser_vocabulary", "", "A file of the names that a local recogniser chooses from."),
            declare_argument("use_sim_time", "false", "Whether time comes from /clock."),
            *declare_common_arguments(),
            make_start_action(plan_camera_launch),
        ]
    )
