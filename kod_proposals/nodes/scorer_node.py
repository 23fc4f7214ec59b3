"""The scorer node."""

import kod_proposals.msg as msg
from kod_proposals.nodes.base_node import BaseNode, run_node
from kod_proposals.nodes.conversions import read_tracks, write_array_field
from kod_proposals.nodes.parameters import declare_parameter_section
from kod_proposals.parameters import ScorerParameters
from kod_proposals.scoring.scorer import Scorer


class ScorerNode(BaseNode):
    """Adds scores to the tracker's messages, and tells the tracker which tracks to end."""

    def __init__(self) -> None:
        super().__init__("scorer")
        self._apply_parameters(declare_parameter_section(self, ScorerParameters, self._apply_parameters))
        self._scored_tracks_publisher = self.create_required_publisher(msg.Tracks, "scored_tracks", "consolidator")
        self._verdicts_publisher = self.create_required_publisher(msg.Verdicts, "verdicts", "tracker")
        self.create_required_subscription(msg.Tracks, "tracks", self._on_tracks, "tracker")

    def _apply_parameters(self, parameters: ScorerParameters) -> None:
        self._scorer = Scorer(parameters)

    def _on_tracks(self, message: msg.Tracks) -> None:
        tracks = read_tracks(message)
        verdicts = self._scorer.update(tracks, message.frame.time)
        if verdicts.ended.any():
            self._verdicts_publisher.publish(msg.Verdicts(ended=tracks.ids[verdicts.ended].tolist()))
        write_array_field(message.scores, verdicts.scores)
        self._scored_tracks_publisher.publish(message)
        self.record_frame(message, self.statistics.count_dropped_by_number(message.frame.epoch, message.frame.number))


def main() -> None:
    """Run the scorer node."""
    run_node(ScorerNode)
