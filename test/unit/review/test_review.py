"""The review app: its corrections and undo, its access checks, and its pages in a real browser."""

import shutil
import threading
from contextlib import closing, contextmanager

import pytest
from helpers.synthetic_tracks import TrackSimulator, make_shelf_objects
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from selenium.common import StaleElementReferenceException
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.wait import WebDriverWait
from werkzeug import Response
from werkzeug.serving import make_server

from kod_proposals.consolidator import Consolidator
from kod_proposals.errors import InputError
from kod_proposals.inventory.inventory import Inventory
from kod_proposals.inventory.records import NOT_AN_OBJECT, Answer
from kod_proposals.parameters import ConsolidatorParameters
from kod_proposals.review import app
from kod_proposals.review.editor import EditRequest, InventoryEditor

SECRET = "a-secret"
MARKUP = "<img src=x onerror=alert(1)>\"' {{ 7 * 7 }} 杯"
WAIT_TIMEOUT_S = 30


@pytest.fixture
def inventory(visits_directory, tmp_path):
    shutil.copy(visits_directory / "store", tmp_path / "store")
    with closing(Inventory(tmp_path / "store")) as inventory:
        yield inventory


@pytest.fixture
def client(inventory):
    return app.make_app(inventory, inventory.path, SECRET).test_client()


def get_visible_state(inventory):
    """Return everything that a user can observe about the best candidates and the hidden ones."""
    candidate_states = []
    for candidate in inventory.ranking(limit=6) + inventory.ranking(hidden=True):
        view_keys = sorted(view.key for view in inventory.views(candidate.id, -1))
        sightings = {camera: rows.tobytes() for camera, rows in inventory.sightings(candidate.id).items()}
        candidate_states.append((candidate, view_keys, inventory.answers(candidate.id), sightings))
    return inventory.open_queries(), candidate_states


EDITS = st.tuples(
    st.sampled_from(["rename", "merge", "merge", "split", "hide", "show", "apart"]),
    st.lists(st.integers(0, 4), min_size=1, max_size=3),
    st.sampled_from(["", "mug", "tin", NOT_AN_OBJECT]),
)


@settings(max_examples=25, phases=[Phase.generate])
@given(st.lists(EDITS, min_size=3, max_size=6))
def test_undo_reverts_every_edit_and_a_rejected_edit_changes_nothing(visits_directory, tmp_path_factory, edits):
    store_path = tmp_path_factory.mktemp("undo") / "store"
    shutil.copy(visits_directory / "store", store_path)
    with closing(Inventory(store_path)) as inventory:
        editor = InventoryEditor(inventory)
        ranked_ids = [candidate.id for candidate in inventory.ranking()]
        previous_states = []
        for action, indices, name in edits:
            previous_state = get_visible_state(inventory)
            candidate_ids = [ranked_ids[index] for index in indices]
            view_keys = (inventory.views(candidate_ids[0], -1)[-1].key,)
            try:
                editor.apply_action(action, EditRequest(candidate_ids, name, view_keys))
                previous_states.append(previous_state)
            except InputError:
                assert get_visible_state(inventory) == previous_state
        for expected_state in reversed(previous_states):
            editor.apply_action("undo", EditRequest([]))
            assert get_visible_state(inventory) == expected_state
        assert not editor.undo_description


def test_a_running_consolidator_applies_an_undone_merge_and_a_keep_apart(tmp_path):
    overlapping_objects = [((20, 20, 60, 60), 0, 0.6), ((50, 20, 60, 60), 1, 0.6)]
    parameters = ConsolidatorParameters(store=str(tmp_path / "store"), query_delay=0.5)
    simulator = TrackSimulator(Consolidator(parameters), overlapping_objects)
    ids = list(simulator.observe_view(0).values())
    with closing(Inventory(tmp_path / "store")) as inventory, closing(simulator.consolidator):
        editor = InventoryEditor(inventory)
        editor.apply_action("merge", EditRequest(ids))
        simulator.observe_view(0)
        editor.apply_action("undo", EditRequest([]))
        simulator.observe_empty_view()
        assert list(simulator.observe_view(0).values()) == ids
        editor.apply_action("apart", EditRequest(ids))
        simulator.consolidator.parameters = ConsolidatorParameters(copy_overlap=0.2)
        assert list(simulator.observe_view(0, 3).values()) == ids


def test_a_running_consolidator_applies_several_edits_between_two_frames(tmp_path):
    parameters = ConsolidatorParameters(store=str(tmp_path / "store"), query_delay=0.5)
    simulator = TrackSimulator(Consolidator(parameters), make_shelf_objects(0, range(5)))
    *ids, forgotten_id = simulator.observe_view(0).values()
    assert len(ids) == 4
    with closing(Inventory(tmp_path / "store")) as inventory, closing(simulator.consolidator):
        editor = InventoryEditor(inventory)
        editor.apply_action("merge", EditRequest(ids[:2]))
        editor.apply_action("undo", EditRequest([]))
        editor.apply_action("merge", EditRequest(ids[2:]))
        editor.apply_action("forget", EditRequest([forgotten_id]))
        simulator.observe_empty_view(0.1)
        editor.apply_action("undo", EditRequest([]))
        assert sorted(candidate.id for candidate in inventory.ranking()) == sorted(ids)
        assert ids[1] not in simulator.get_event_ids("merged")
        with pytest.raises(InputError, match="no object"):
            inventory.listed(forgotten_id)


def test_similar_objects_are_duplicates_unless_covisible_or_confidently_named_differently():
    objects = make_shelf_objects(0, [0, 1, 1]) + make_shelf_objects(2000, [7, 8, 9, 0])
    simulator = TrackSimulator(Consolidator(ConsolidatorParameters(query_delay=0.5)), objects)
    first_id = simulator.observe_view(0, 1)[0]
    simulator.observe_empty_view()
    second_id = simulator.observe_view(2000, 1)[6]
    inventory = simulator.consolidator.inventory
    assert [{first.id, second.id} for first, second in inventory.find_duplicates(9)] == [{first_id, second_id}]
    for confidence, expected_pair_count in ((0.9, 1), (1, 0)):
        for candidate_id in (first_id, second_id):
            inventory.answer(candidate_id, Answer(f"tin {candidate_id}", confidence))
        assert len(inventory.find_duplicates(9)) == expected_pair_count


def test_a_request_without_the_secret_is_rejected(client):
    for url in ("/", "/wrong/", "/é/", "/static/review.js"):
        assert client.get(url).status_code == 403


def test_a_request_for_another_host_is_rejected(client):
    assert client.get(f"/{SECRET}/", headers={"Host": "other.test"}).status_code == 400


def test_an_action_needs_a_post_from_the_same_origin(client, inventory):
    candidate_id = inventory.ranking()[0].id
    for headers in ({}, {"Origin": "null"}, {"Origin": "http://localhost:9"}):
        assert client.post(f"/{SECRET}/do/hide", data={"id": candidate_id}, headers=headers).status_code == 403
    assert client.get(f"/{SECRET}/do/hide?id={candidate_id}").status_code == 405
    assert not inventory.listed(candidate_id).hidden


def test_a_huge_number_in_the_url_causes_no_server_error(client):
    number = 10**30
    expected_statuses = {
        f"objects/{number}": 404,
        f"views/{number}.jpg": 404,
        f"?page={number}": 200,
        f"changes?visit={number}": 200,
    }
    assert {url: client.get(f"/{SECRET}/{url}").status_code for url in expected_statuses} == expected_statuses


def test_an_invalid_name_is_rejected_with_its_reason(client, inventory):
    form = {"id": inventory.ranking()[0].id, "name": "two\nlines"}
    response = client.post(f"/{SECRET}/do/rename", data=form, headers={"Origin": "http://localhost"})
    assert response.status_code == 409
    assert "one line" in response.text


@contextmanager
def serve_app(wsgi_app):
    server = make_server("127.0.0.1", 0, wsgi_app, threaded=True)
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    try:
        yield f"http://localhost:{server.port}"
    finally:
        server.shutdown()


class ReviewPage:
    """Drives the review app at `base_url` in a browser."""

    def __init__(self, browser, base_url):
        self.browser = browser
        self.base_url = base_url

    def load_url(self, relative_url=""):
        self.browser.get(self.base_url + relative_url)

    def find_elements(self, selector):
        return self.browser.find_elements("css selector", selector)

    def get_card_ids(self):
        script = "return [...document.querySelectorAll('li[data-id]')].map(card => Number(card.dataset.id))"
        return self.browser.execute_script(script)

    def get_text(self, selector):
        """Read the text in one call, because a refresh can replace the element between two calls."""
        return self.browser.execute_script("return document.querySelector(arguments[0])?.textContent ?? ''", selector)

    def send_keys(self, *keys, expected_message=None):
        ActionChains(self.browser, 0).send_keys(*keys).perform()
        if expected_message:
            self.wait_for_message(expected_message)

    def click_element(self, selector, index=0, expected_message=None):
        self.find_elements(selector)[index].click()
        if expected_message:
            self.wait_for_message(expected_message)

    def search_name(self, query):
        """Type `query`, and wait for its results. The results of its prefixes can be displayed first, and differ."""
        self.send_keys("/", query)
        self.wait_until(lambda: self.get_text("#count bdi") == query)

    def wait_until(self, condition):
        WebDriverWait(self.browser, WAIT_TIMEOUT_S, 0.05, [StaleElementReferenceException]).until(lambda _: condition())

    def wait_for_message(self, prefix):
        self.wait_until(lambda: self.find_elements("#message")[0].text.startswith(prefix))

    def open_forget_dialog(self):
        self.click_element("[data-action=forget]")
        self.wait_until(lambda: self.find_elements("dialog[open]"))


@pytest.fixture
def page(browser, inventory, monkeypatch):
    monkeypatch.setattr(app, "CARDS_PER_PAGE", 12)
    browser.set_window_size(1280, 1000)
    with serve_app(app.make_app(inventory, inventory.path, SECRET)) as origin:
        page = ReviewPage(browser, f"{origin}/{SECRET}/")
        page.load_url()
        yield page
        browser.get("about:blank")


def test_by_keyboard_several_are_named_found_hidden_and_restored(page, inventory):
    ids = page.get_card_ids()
    page.send_keys(Keys.RIGHT, " ", Keys.RIGHT, Keys.RIGHT, " ")
    page.send_keys("r", MARKUP, Keys.ENTER, expected_message="Named 2 objects")
    assert [element.text for element in page.find_elements(".name bdi")] == [MARKUP] * 2
    assert not page.find_elements("img[src=x]")

    page.search_name("IMG SRC")
    assert page.get_card_ids() == [ids[0], ids[2]]
    page.send_keys(Keys.DOWN, "a", "h", expected_message="Hid 2 objects")
    assert not page.get_card_ids()
    assert inventory.count_candidates(hidden=True) == 2

    page.send_keys("u", expected_message="Undone: Hid")
    page.send_keys("u", expected_message="Undone: Named")
    assert not inventory.count_candidates(hidden=True)
    assert not inventory.count_candidates(name="img")


def test_the_n_key_opens_the_next_page(page, inventory):
    expected_ids = [candidate.id for candidate in inventory.ranking(limit=12, offset=12)]
    page.send_keys("n")
    page.wait_until(lambda: page.get_card_ids() == expected_ids)


def test_by_mouse_objects_are_merged_split_and_forgotten(page, inventory):
    ids = page.get_card_ids()
    inventory.answer(ids[0], Answer("tin", 0.9))
    inventory.answer(ids[1], Answer("carton", 0.9))
    page.wait_until(lambda: len(page.find_elements(".name")) == 2)  # The page polls the store.
    page.click_element("li > input")
    third_crop = page.find_elements("li .crop")[2]
    ActionChains(page.browser, 0).key_down(Keys.SHIFT).click(third_crop).key_up(Keys.SHIFT).perform()
    page.click_element("[data-action=merge]")
    page.click_element("#name-dialog .primary", expected_message="Merged 3 objects")
    assert page.get_card_ids()[:2] == [ids[0], ids[3]]
    assert inventory.listed(ids[1]).answer.name == "tin"

    page.click_element("li .crop")
    page.wait_until(lambda: page.find_elements("#views"))
    view_count = len(page.find_elements("#views li"))
    page.click_element("#views li", 1)
    page.click_element("[data-action=split]", expected_message="Split object")
    assert len(page.find_elements("#views li")) == view_count - 1

    page.open_forget_dialog()
    page.send_keys(Keys.ENTER)  # The Cancel button has the focus.
    page.wait_until(lambda: not page.find_elements("dialog[open]"))
    assert inventory.listed(ids[0])
    page.open_forget_dialog()
    page.click_element("#forget-dialog .danger")
    page.wait_until(page.get_card_ids)
    assert ids[0] not in page.get_card_ids()
    assert not page.find_elements("[data-action=undo]")[0].is_enabled()


def test_a_suggested_pair_is_merged_or_dismissed(page, inventory):
    first_id, second_id = page.get_card_ids()[:2]
    inventory.find_duplicates = lambda _: [(inventory.listed(first_id), inventory.listed(second_id))]
    page.load_url("duplicates")
    page.send_keys(Keys.RIGHT, "d", expected_message="Kept objects")
    page.send_keys("m", expected_message="Merged 2 objects")
    assert inventory.listed(second_id).id == first_id


@pytest.mark.parametrize(
    "event_source",
    [
        pytest.param("new MouseEvent('click', {bubbles: true, detail: 2})", id="double_click"),
        pytest.param("new KeyboardEvent('keydown', {bubbles: true, key: 'm', repeat: true})", id="held_key"),
    ],
)
def test_repeated_input_merges_one_pair(page, inventory, event_source):
    ids = page.get_card_ids()[:4]

    def find_unmerged_pairs(_):
        pairs = [(inventory.listed(ids[index]), inventory.listed(ids[index + 1])) for index in (0, 2)]
        return [(first, second) for first, second in pairs if first.id != second.id]

    inventory.find_duplicates = find_unmerged_pairs
    page.load_url("duplicates")
    page.click_element("[data-action=merge]", expected_message="Merged 2 objects")
    button = page.find_elements("[data-action=merge]")[0]
    page.browser.execute_script("arguments[0].focus()", button)
    page.browser.execute_script(f"arguments[0].dispatchEvent({event_source})", button)
    page.send_keys("u", expected_message="Undone")
    assert [inventory.listed(candidate_id).id for candidate_id in ids] == ids


def test_the_forget_dialog_shows_the_affected_images(page, inventory):
    previews = {candidate_id: inventory.preview_forget([candidate_id]) for candidate_id in page.get_card_ids()}
    candidate_id, preview = max(previews.items(), key=lambda item: len(item[1].redacted_views))
    expected_labels = {f"View {view.view_key}" for view in preview.redacted_views}
    assert expected_labels
    page.load_url(f"objects/{candidate_id}")
    page.open_forget_dialog()
    assert {image.get_attribute("alt") for image in page.find_elements("#forget-dialog img")} >= expected_labels


def test_a_click_on_a_map_marker_focuses_its_card(page, inventory):
    page.click_element(".plan .appeared circle")
    (appeared_id,) = (change.id for change in inventory.changes() if change.change == "appeared")
    assert page.browser.switch_to.active_element.get_attribute("id") == f"id{appeared_id}"


def test_every_page_fits_a_phone_and_loads_its_images(page):
    first_id = page.get_card_ids()[0]
    device_metrics = {"width": 360, "height": 2400, "deviceScaleFactor": 1, "mobile": True}
    are_images_loaded_script = "return [...document.images].every(image => image.naturalWidth)"
    page.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", device_metrics)
    try:
        for relative_url in ("", "duplicates", "hidden", f"objects/{first_id}", "changes"):
            page.load_url(relative_url)
            assert page.browser.execute_script("return document.documentElement.scrollWidth") == 360
            page.wait_until(lambda: page.browser.execute_script(are_images_loaded_script))
        assert len(page.find_elements(".changes img")) == 6
    finally:
        page.browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


def test_another_origin_has_no_access_even_with_the_url(page, inventory):
    image_url = page.find_elements(".crop")[0].get_attribute("src")
    first_id = page.get_card_ids()[0]
    embedding_page = Response(f'<img src="{image_url}"><iframe src="{page.base_url}"></iframe>', mimetype="text/html")
    script = """
        const [baseUrl, id] = arguments;
        const post = {method: "POST", mode: "no-cors", body: new URLSearchParams({id})};
        return Promise.allSettled([fetch(baseUrl), fetch(baseUrl + "do/hide", post)])
            .then(([getResult]) => [getResult.status, document.images[0].naturalWidth]);
    """
    with serve_app(embedding_page) as other_origin:
        page.browser.get(other_origin)
        assert page.browser.execute_script(script, page.base_url, first_id) == ["rejected", 0]
        page.browser.switch_to.frame(0)
        assert not page.get_card_ids()
        page.browser.switch_to.default_content()
    assert not inventory.listed(first_id).hidden
