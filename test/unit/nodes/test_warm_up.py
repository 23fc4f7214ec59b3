"""The nodes' warm-up functions match the stages' current interfaces."""

from kod_proposals.inventory.association import layout_alignment
from kod_proposals.nodes.warm_up import warm_up_consolidator, warm_up_tracker


def test_tracker_warm_up_runs():
    warm_up_tracker()


def test_consolidator_warm_up_compiles_the_alignment_kernel():
    warm_up_consolidator()
    assert layout_alignment._find_consensus.signatures
