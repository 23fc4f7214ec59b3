"""Search by name, and the similarity thresholds of twins and duplicates."""

from contextlib import closing

import pytest
from helpers import synthetic_tracks
from helpers.synthetic_tracks import TrackSimulator, make_appearance, make_shelf_objects, make_similar_appearance

from kod_proposals.consolidator import Consolidator
from kod_proposals.errors import InputError
from kod_proposals.inventory.inventory import Inventory
from kod_proposals.inventory.records import Answer
from kod_proposals.networks.model import ModelInfo, SimilarityThresholds
from kod_proposals.parameters import ConsolidatorParameters
from kod_proposals.review.app import make_app


@pytest.fixture(scope="module")
def inventory(tmp_path_factory):
    store_path = tmp_path_factory.mktemp("search") / "store"
    parameters = ConsolidatorParameters(store=str(store_path), query_delay=0.5, allow_people=True)
    with closing(Consolidator(parameters)) as consolidator:
        TrackSimulator(consolidator, make_shelf_objects(0, [0])).observe_view(0)
        yield consolidator.inventory


@pytest.mark.parametrize(
    ("name", "query", "is_match"),
    [
        ("soap dispenser", "pen", False),
        ("cupboard", "cup", False),
        ("red coffee mug", " MUG red ", True),
        ("red coffee mug", "blue mug", False),
        ("T-shirt (Ann's)", "shirt ann", True),
        ("salt+pepper", "pepper", True),
        ("Müsli", "musli", True),
        ("cafe\u0301", "CAFÉ", True),
        ("Straße", "strasse", True),
        ("smørbrød", "smorbrod", True),
        ("mug", "\uff2d\uff35\uff27", True),
        ("コーヒーカップ", "カップ", True),
        ("バン", "パン", False),
        ("mug", "%", False),
        ("?", "?", True),
    ],
)
def test_search_matches_complete_words(inventory, name, query, is_match):
    (record,) = inventory.ranking()
    inventory.answer(record.id, Answer(name, 1))
    page = make_app(inventory, inventory.path, "secret").test_client().get("/secret/", query_string={"name": query})
    assert (f'data-id="{record.id}"' in page.text) == is_match
    if is_match:
        assert inventory.where(query)[0].listed.id == record.id
    else:
        with pytest.raises(InputError, match="no object is called"):
            inventory.where(query)


@pytest.mark.parametrize(("threshold", "is_similar"), [(0.85, True), (0.99, False)])
@pytest.mark.parametrize("similarity", [0.87, 0.96])
def test_twins_and_duplicates_use_the_models_thresholds(tmp_path, monkeypatch, threshold, is_similar, similarity):
    appearances = [make_appearance(0), make_similar_appearance(make_appearance(0), similarity)]
    monkeypatch.setattr(synthetic_tracks, "make_appearance", appearances.__getitem__)
    parameters = ConsolidatorParameters(store=str(tmp_path / "store"), query_delay=0.5, allow_people=True)
    thresholds = SimilarityThresholds(look_alike=0.98, twins=threshold, same_object=threshold)
    with closing(Consolidator(parameters, ModelInfo("network", thresholds))) as consolidator:
        run = TrackSimulator(consolidator, make_shelf_objects(0, [0]) + make_shelf_objects(2000, [1]))
        named_id = run.observe_view(0)[0]
        run.observe_empty_view()
        other_id = run.observe_view(2000)[1]

    with closing(Inventory(tmp_path / "store")) as inventory:
        assert len(inventory.find_duplicates(9)) == is_similar
        inventory.answer(named_id, Answer("mug", 1))
        inventory.take_query(twins=True)
        assert (inventory.listed(other_id).answer is not None) == is_similar
