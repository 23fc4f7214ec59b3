"""The `replay` command."""

import os
import sys
from pathlib import Path

import click
import cv2
from rclpy.utilities import remove_ros_args

from kod_proposals.cli import options
from kod_proposals.cli.error_handling import run_command
from kod_proposals.core.paths import expand_user_path
from kod_proposals.io.inputs import open_input
from kod_proposals.io.recording import InputOptions
from kod_proposals.launching.names import join_namespace, split_comma_list
from kod_proposals.launching.plan import NODE_NAMES, PRIVATE_TF_REMAPPINGS, CameraConfig, plan_pipeline_nodes
from kod_proposals.launching.subprocesses import run_processes
from kod_proposals.nodes.middleware import open_rclpy_context
from kod_proposals.nodes.player import PlayerNode
from kod_proposals.presets import load_parameters
from kod_proposals.results.run_writer import check_output_directory


@click.command()
@click.argument("source", type=options.PATH_TYPE, metavar="INPUT")
@options.output_directory
@options.preset
@options.topics
@options.depth
@options.poses
@options.calibration
@click.option("--store", metavar="FILE", help="A file that keeps the objects from run to run.")
@click.option("--nodes", default=",".join(NODE_NAMES), help="The nodes to start. The others must run elsewhere.")
@click.option("--clock", is_flag=True, help="Publishes /clock, and runs the nodes in simulated time.")
@click.option("--attach", is_flag=True, help="Plays to nodes that run already, and publishes /clock and /tf.")
def replay(
    source: Path,
    output: Path,
    preset: str,
    topic: tuple[str, ...],
    depth: tuple[str, ...],
    poses: str | None,
    calibration: str | None,
    store: str | None,
    nodes: str,
    clock: bool,
    attach: bool,
) -> None:
    """Play INPUT in real time through the nodes, and write the same output directory as `kod run`."""
    cv2.setNumThreads(1)
    source = expand_user_path(source).resolve()
    output = expand_user_path(output).resolve()
    rectified = load_parameters(preset).consolidator.rectified
    input_options = InputOptions(topic, depth, rectified=rectified, poses=poses, calibration=calibration)
    recording = open_input(source, input_options)
    check_output_directory(output)

    namespace = None if attach else f"/replay_{os.getpid()}"
    tf_topic = "/tf" if attach else PRIVATE_TF_REMAPPINGS["/tf"]
    player = PlayerNode(namespace, recording.camera_names, publish_clock=clock or attach, tf_topic=tf_topic)
    tf_remappings = {
        name: join_namespace(player.get_namespace(), private_topic)
        for name, private_topic in PRIVATE_TF_REMAPPINGS.items()
    }
    process_specs = plan_pipeline_nodes(
        [CameraConfig(name) for name in player.camera_namespaces.values()],
        player.get_namespace(),
        preset,
        overrides=options.add_option_overrides((), store=store, export_folder=output),
        node_names=[] if attach else split_comma_list(nodes),
        remappings=tf_remappings,
        use_sim_time=clock,
    )
    with run_processes(process_specs) as processes:
        player.wait_for_nodes(processes)
        frame_numbers = player.play_recording(recording)
        click.echo(player.request_export(output, source.name, frame_numbers))


def main() -> None:
    """Run the `replay` command."""
    with open_rclpy_context():
        sys.argv = remove_ros_args(sys.argv)
        run_command(replay)
