"""The recognisers and their worker, against a server on loopback."""

import itertools
import json
import random
import shutil
import sys
import threading
import time
from contextlib import closing, suppress
from dataclasses import replace

import pytest
from helpers.proxy_server import serve_proxy
from helpers.recogniser_server import MUG_REPLY, make_chat_completion, make_error_reply, serve_recogniser
from helpers.synthetic_tracks import TrackSimulator, make_shelf_objects
from hypothesis import given
from hypothesis import strategies as st
from skimage import data

from kod_proposals.consolidator import Consolidator
from kod_proposals.errors import InputError
from kod_proposals.inventory.inventory import Inventory
from kod_proposals.inventory.records import NOT_AN_OBJECT, Answer
from kod_proposals.inventory.storage import queries
from kod_proposals.networks.model import ModelInfo
from kod_proposals.parameters import ConsolidatorParameters, RecogniserParameters
from kod_proposals.recognition import worker
from kod_proposals.recognition.factory import open_recogniser
from kod_proposals.recognition.replies import ParseError, parse_answer
from kod_proposals.recognition.vocabulary import HOUSEHOLD_VOCABULARY_PATH, read_vocabulary

API_KEY = "sk-test-0123456789abcdef"
DRAFT_REPLY = '{"name": "bowl", "confidence": 0.8}'
PROMPT_EXAMPLE = '{"name": "coffee mug", "confidence": 0.9}'
for_both_methods = pytest.mark.parametrize("method", ["http", "openai"])


class FakeClock:
    """A replacement for the `time` module that advances only in `sleep`."""

    def __init__(self):
        self._time_s = time.time()

    def time(self):
        return self._time_s

    monotonic = time

    def sleep(self, duration_s):
        self._time_s += max(duration_s, 1e-6)  # A smaller step is below the resolution of a Unix time.


def create_store(path, appearance_ids):
    """Create a store with one open query for each appearance, in descending order of score."""
    objects = [
        (box, appearance_id, 0.9 - 0.08 * index)
        for index, (box, appearance_id, _) in enumerate(make_shelf_objects(0, appearance_ids))
    ]
    consolidator = Consolidator(ConsolidatorParameters(store=str(path), query_delay=0.5), ModelInfo("a network"))
    with closing(consolidator):
        TrackSimulator(consolidator, objects).observe_view(0, 0.8)
    return path


@pytest.fixture(scope="module")
def template_store_path(tmp_path_factory):
    return create_store(tmp_path_factory.mktemp("template") / "store", range(5))


@pytest.fixture
def inventory(template_store_path, tmp_path, monkeypatch):
    """An inventory with five open queries."""
    monkeypatch.setenv("OPENAI_API_KEY", API_KEY)
    monkeypatch.setattr(worker, "POLL_INTERVAL_S", 0.01)
    with closing(Inventory(shutil.copy(template_store_path, tmp_path / "store"))) as inventory:
        yield inventory


@pytest.fixture
def clock(inventory, monkeypatch):
    """The clock of the worker's timeouts and backoff, and of the store's leases."""
    clock = FakeClock()
    monkeypatch.setattr(worker, "time", clock)
    monkeypatch.setattr(queries, "time", clock)
    return clock


def run_worker(inventory, url, method="http", is_stop_requested=lambda: False, follow=False, **overrides):
    parameters = RecogniserParameters(method, url, "a-model", **{"pause": 0.005} | overrides)
    return list(
        worker.RecognitionWorker(inventory, open_recogniser(parameters), parameters, is_stop_requested).run(follow)
    )


def get_names(inventory):
    return [candidate.answer.name if candidate.answer else None for candidate in inventory.ranking()]


def get_ranked_ids(inventory):
    return [candidate.id for candidate in inventory.ranking()]


@for_both_methods
def test_queries_are_sent_once_and_best_first_and_only_the_chat_endpoint_gets_the_key(inventory, method):
    with serve_recogniser() as (url, requests):
        assert [result.id for result in run_worker(inventory, url, method)] == get_ranked_ids(inventory)
        assert run_worker(inventory, url, method) == []
    assert get_names(inventory) == ["mug"] * 5
    expected_authorisation = f"Bearer {API_KEY}" if method == "openai" else None
    assert [request.authorisation for request in requests] == [expected_authorisation] * 5
    assert all(request.jpeg.startswith(b"\xff\xd8") for request in requests)


@for_both_methods
def test_every_query_is_answered_once_despite_random_faults_and_an_outage(inventory, clock, method):
    timeout_s = 60
    outage_duration_s = 0.6
    rng = random.Random(4)
    faults = itertools.cycle([make_error_reply(500), make_error_reply(429, retry_after="0.01"), None, "timeout"])
    request_times_s = []
    worker_finished = threading.Event()

    def make_reply(_):
        request_times_s.append(clock.time())
        if len(request_times_s) > 2 and clock.time() < request_times_s[2] + outage_duration_s:
            return make_error_reply(503, "Loading model")
        reply = next(faults) if rng.random() < 1 / 3 else MUG_REPLY
        if reply != "timeout":
            return reply
        clock.sleep(timeout_s + 1)
        worker_finished.wait(timeout_s)
        return MUG_REPLY

    with serve_recogniser(make_reply) as (url, requests):
        run_worker(inventory, url, method, pause=0.01, timeout=timeout_s)
        worker_finished.set()
    assert len(get_ranked_ids(inventory)) == 5
    for candidate_id in get_ranked_ids(inventory):
        assert [record.answer for record in inventory.answers(candidate_id)] == [("mug", 0.9)]
    assert 8 < len(requests) < 25


@for_both_methods
def test_a_query_is_retried_after_the_delay_of_a_rate_limit(inventory, clock, method):
    request_times_s = []

    def make_reply(_):
        request_times_s.append(clock.time())
        return MUG_REPLY if len(requests) > 1 else make_error_reply(429, retry_after="0.3")

    with serve_recogniser(make_reply) as (url, requests):
        run_worker(inventory, url, method)
    assert request_times_s[1] >= request_times_s[0] + 0.3
    assert requests[1].jpeg == requests[0].jpeg


@for_both_methods
def test_an_unreachable_server_leaves_the_queries_open(inventory, clock, method):
    with serve_recogniser() as (url, _):
        pass
    with pytest.raises(InputError, match=r"cannot be reached.*stay open"):
        run_worker(inventory, url, method, patience=0.05)
    assert inventory.open_queries() == 5


@pytest.mark.parametrize(
    ("reply", "expected_text"),
    [
        (make_error_reply(401, f"Incorrect API key provided: {API_KEY}", "invalid_api_key"), "401: Incorrect API key"),
        (make_error_reply(404, "model 'a-model' not found"), "not found"),
        (make_error_reply(429, "You exceeded your current quota", "insufficient_quota"), "no credit"),
        (make_error_reply(400, f"image input is not supported with {API_KEY}"), "not supported"),
        ((200, "<html>Log in</html>", {}), "no chat completion"),
    ],
)
def test_a_configuration_error_stops_the_worker_and_leaves_the_queries_open(inventory, caplog, reply, expected_text):
    with serve_recogniser(lambda _: reply) as (url, requests), pytest.raises(InputError, match=expected_text) as raised:
        run_worker(inventory, url, "openai")
    assert API_KEY not in str(raised.value) + caplog.text
    assert inventory.open_queries() == 5
    assert len(requests) <= worker.MAX_CONSECUTIVE_REJECTIONS


@pytest.mark.parametrize(("status", "expected_open_count"), [(400, 0), (500, 1)])
def test_an_image_that_always_fails_blocks_no_other(inventory, clock, status, expected_open_count):
    def make_reply(request):
        return make_error_reply(status) if request.jpeg == requests[0].jpeg else MUG_REPLY

    with serve_recogniser(make_reply) as (url, requests):
        run_worker(inventory, url, is_stop_requested=lambda: len(requests) > 9, pause=0.05)
    assert get_names(inventory) == [None] + ["mug"] * 4
    assert inventory.open_queries() == expected_open_count


@pytest.mark.parametrize(
    ("text", "expected_name"),
    [
        (f"<think>A {{cup}}?</think>\n```json\n{MUG_REPLY}\n```", "mug"),
        ('{"name": "茶杯", "confidence": 1}', "茶杯"),
        ('{"name": null, "confidence": 0.9}', NOT_AN_OBJECT),
        ('{"name": "It is hard to say, but it may be a mug", "confidence": 0.9}', None),
        ('{"name": "Unknown", "confidence": 0.9}', None),
        ('{"name": "mug", "confidence": 0.2}', None),
        (json.dumps({"name": API_KEY, "confidence": 1}), None),
    ],
)
def test_only_a_short_and_confident_answer_sets_a_name(inventory, text, expected_name):
    with serve_recogniser(lambda _: text) as (url, _):
        results = run_worker(inventory, url, "openai")
    assert [answer.name if answer else None for _, answer in results] == [expected_name] * 5
    assert not inventory.open_queries()


@given(st.text() | st.none() | st.integers() | st.lists(st.text()), st.floats() | st.text() | st.none())
def test_the_store_accepts_every_parsed_answer(name, confidence):
    with suppress(ParseError):
        if answer := parse_answer(json.dumps({"name": name, "confidence": confidence}), 6):
            queries.check_answer(answer)


@for_both_methods
@pytest.mark.parametrize(
    "text",
    [
        f"Here is the answer: {MUG_REPLY} The image is slightly blurred.",
        f"Sure {{really}}!\n```JSON\n{MUG_REPLY}\n```\nAnything else?",
        f"Perhaps {DRAFT_REPLY}? No.</think>\n{MUG_REPLY}",
        f"{MUG_REPLY}\n</think>",
        f"<think>{DRAFT_REPLY}</think><answer>{MUG_REPLY}</answer>",
        f"In the format {PROMPT_EXAMPLE}, it is {MUG_REPLY}, I repeat: {MUG_REPLY}",
        f"\ufeff{MUG_REPLY}",
        f"With the fields {{name, confidence}}: {MUG_REPLY}",
        f"[{MUG_REPLY}]",
        f'{{"result": {MUG_REPLY}}}',
        f'{{"name": "mug", "confidence": 0.9, "alternatives": [{DRAFT_REPLY}]}}',
        json.dumps(MUG_REPLY),
        "{'Name': 'mug', confidence: '90%',}",
        '{"name": " mug", "confidence": 90}',
    ],
)
def test_a_wrapped_answer_is_parsed(inventory, method, text):
    with serve_recogniser(lambda _: text) as (url, _):
        recogniser = open_recogniser(RecogniserParameters(method, url, "a-model"))
        assert recogniser.recognise(inventory.take_query().view) == ("mug", 0.9)


@pytest.mark.parametrize(
    "body",
    [
        make_chat_completion(None, reasoning_content=MUG_REPLY),
        make_chat_completion(
            "\n", reasoning=f"Perhaps {DRAFT_REPLY}. No: {MUG_REPLY}, in the format {PROMPT_EXAMPLE} as requested."
        ),
        make_chat_completion(MUG_REPLY, reasoning_content=DRAFT_REPLY),
        make_chat_completion([{"type": "thinking", "thinking": DRAFT_REPLY}, {"type": "text", "text": MUG_REPLY}]),
        make_chat_completion(json.loads(MUG_REPLY)),
        make_chat_completion(
            None, tool_calls=[{"type": "function", "function": {"name": "answer", "arguments": MUG_REPLY}}]
        ),
    ],
)
def test_an_answer_is_found_in_any_field_of_a_chat_message(inventory, body):
    with serve_recogniser(lambda _: (200, body, {})) as (url, _):
        recogniser = open_recogniser(RecogniserParameters("openai", url, "a-model"))
        assert recogniser.recognise(inventory.take_query().view) == ("mug", 0.9)


@pytest.mark.parametrize(
    ("method", "reply", "expected_text"),
    [
        ("http", "Certainly! This appears to be a mug.", "appears to be a mug"),
        ("http", "", "no answer text"),
        ("http", '{"label": "mug", "score": 0.9}', '"label": "mug"'),
        ("http", '{"name": ["mug"], "confidence": 0.9}', "neither a string nor null"),
        ("http", f"<!DOCTYPE html><p>Replies look like {MUG_REPLY}", "web page"),
        ("http", "{" * 3000, "{{{..."),
        ("openai", '{"name": "mu', '{"name": "mu'),
        ("openai", '{"name": "mug", "confidence": NaN}', "from 0 to 1"),
        ("openai", '{"name": "mug", "confidence": 8}', "from 0 to 1"),
        ("openai", f"Either {MUG_REPLY} or {DRAFT_REPLY}", "2 different answers"),
        ("openai", f"<think>Perhaps {DRAFT_REPLY}, or", "inside its reasoning"),
        ("openai", f"\x1b[2J{'x' * 185}{API_KEY}", "[key]"),
        ("openai", (200, make_chat_completion("", "length", reasoning_content=DRAFT_REPLY), {}), "token limit"),
        ("openai", (200, make_chat_completion("", reasoning_content=f"Use {PROMPT_EXAMPLE}. A shoe."), {}), "A shoe."),
        ("openai", (200, make_chat_completion(None, refusal="I cannot help with that."), {}), "I cannot help"),
        ("openai", make_error_reply(200, "Provider is overloaded"), "Provider is overloaded"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_unparsable_replies_stop_the_worker_and_leave_all_queries_open(inventory, caplog, method, reply, expected_text):
    with serve_recogniser(lambda _: reply) as (url, requests), pytest.raises(InputError, match="stay open") as raised:
        run_worker(inventory, url, method, follow=True)
    assert expected_text in str(raised.value)
    assert str(raised.value).isprintable()
    assert API_KEY[:8] not in str(raised.value) + caplog.text
    assert len(requests) == 4
    assert [inventory.take_query().id for _ in range(5)] == get_ranked_ids(inventory)


def test_a_query_is_retried_after_one_unparsable_reply(inventory, caplog):
    with serve_recogniser(lambda _: "<html>Busy" if len(requests) == 2 else MUG_REPLY) as (url, requests):
        run_worker(inventory, url)
    assert get_names(inventory) == ["mug"] * 5
    assert "<html>Busy" in caplog.text


def test_a_view_with_unparsable_replies_stays_open_and_blocks_no_other(inventory):
    def make_reply(request):
        return "No idea" if request.jpeg == requests[0].jpeg else MUG_REPLY

    with (
        serve_recogniser(make_reply) as (url, requests),
        pytest.raises(InputError, match=r"No idea.*1 of the queries stay open"),
    ):
        run_worker(inventory, url)
    assert get_names(inventory) == [None] + ["mug"] * 4
    assert len(requests) == 6
    assert inventory.take_query().id == inventory.ranking()[0].id


def test_a_following_worker_sends_a_view_with_unparsable_replies_only_twice(inventory):
    first_id = inventory.ranking()[0].id
    poll_counter = itertools.count()

    def expire_deferral_and_check_stop():
        inventory.put_off(first_id, 0)
        return next(poll_counter) > 20

    with serve_recogniser(lambda _: "No idea") as (url, requests):
        assert run_worker(inventory, url, is_stop_requested=expire_deferral_and_check_stop, follow=True) == []
    assert len(requests) == 2
    assert inventory.open_queries() == 5


@pytest.fixture
def proxy_requests(monkeypatch):
    with serve_proxy(monkeypatch) as requests:
        yield requests


@for_both_methods
@pytest.mark.parametrize("host", ["127.0.0.1", "LocalHost", "0.0.0.0"])
def test_a_loopback_recogniser_bypasses_the_proxy(inventory, proxy_requests, method, host):
    with serve_recogniser() as (url, requests):
        run_worker(inventory, url.replace("127.0.0.1", host), method)
    assert len(requests) == 5
    assert not proxy_requests


@for_both_methods
def test_a_remote_recogniser_is_reached_through_the_proxy(inventory, proxy_requests, method):
    run_worker(inventory, "http://recogniser.invalid/v1", method, patience=0)
    assert len(proxy_requests) == 5


@for_both_methods
@pytest.mark.parametrize("status", [301, 302, 303, 307, 308])
def test_a_redirect_is_not_followed_and_its_target_is_named(inventory, method, status):
    with (
        serve_recogniser() as (target_url, target_requests),
        serve_recogniser(lambda _: make_error_reply(status, Location=f"{target_url}?token=secret")) as (url, requests),
        pytest.raises(InputError) as raised,
    ):
        run_worker(inventory, url, method)
    assert f"redirect to {target_url};" in str(raised.value)
    assert not target_requests
    assert len(requests) == 1
    assert inventory.open_queries() == 5


def test_a_stop_does_not_wait_for_a_silent_server_and_releases_the_query(inventory, monkeypatch):
    monkeypatch.setattr(worker, "SHUTDOWN_GRACE_S", 0.05)
    worker_finished = threading.Event()

    def make_late_reply(_):
        worker_finished.wait(20)
        return MUG_REPLY

    with serve_recogniser(make_late_reply) as (url, requests):
        assert run_worker(inventory, url, is_stop_requested=lambda: bool(requests), follow=True) == []
        worker_finished.set()
    assert inventory.take_query().id == inventory.ranking()[0].id


def test_an_object_that_is_forgotten_during_its_request_is_skipped(inventory):
    first_id = inventory.ranking()[0].id

    def forget_and_reply(_):
        if len(requests) == 1:
            inventory.forget([first_id])
        return MUG_REPLY

    with serve_recogniser(forget_and_reply) as (url, requests):
        assert len(run_worker(inventory, url)) == 4


def test_a_twin_gets_the_name_without_a_query_unless_it_is_reopened(tmp_path):
    with closing(Inventory(create_store(tmp_path / "store", [0, 1, 0, 0]))) as inventory:
        with serve_recogniser(lambda _: MUG_REPLY.replace("mug", f"thing {len(requests)}")) as (url, requests):
            run_worker(inventory, url)
            assert get_names(inventory) == ["thing 1", "thing 2", "thing 1", "thing 1"]
            assert inventory.ranking()[2].answer == Answer("thing 1", 0.81)
            inventory.reopen(inventory.ranking()[2].id)
            run_worker(inventory, url)
        assert get_names(inventory)[2] == "thing 3"


@pytest.mark.parametrize("url", ["", "localhost:8000", "ftp://localhost/x", "http://me:secret@localhost/", "http://[/"])
def test_an_invalid_url_is_rejected(url):
    with pytest.raises(InputError, match="url") as raised:
        open_recogniser(RecogniserParameters(url=url))
    assert "secret" not in str(raised.value)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "openai", None)
    monkeypatch.delitem(sys.modules, "kod_proposals.recognition.openai_client", raising=False)
    with pytest.raises(InputError, match=r"pip install '\.\[openai\]'"):
        open_recogniser(RecogniserParameters("openai", "http://localhost/v1", "a-model"))


def test_a_vocabulary_can_have_a_bom_comments_and_repeated_names(tmp_path):
    (tmp_path / "names").write_bytes("\ufeff# Mine\r\nmug \r\n\r\nTee  kanne\r\nmug\r\n".encode())
    assert read_vocabulary(tmp_path / "names") == ["mug", "Tee kanne"]


def test_the_default_vocabulary_has_over_a_hundred_names():
    assert len(read_vocabulary(HOUSEHOLD_VOCABULARY_PATH)) > 100


def test_the_local_model_names_a_photograph_from_the_users_vocabulary(inventory, tmp_path, monkeypatch):
    local_model = pytest.importorskip("kod_proposals.recognition.local_model", reason="needs the local extra")
    hub = pytest.importorskip("huggingface_hub")
    if not hub.try_to_load_from_cache(local_model.DEFAULT_MODEL_NAME, "model.safetensors"):
        pytest.skip("needs the model that kod recognise --local downloads")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / "names").write_text("hammer\ncup of coffee\nshoe")
    recogniser = open_recogniser(RecogniserParameters("local", vocabulary=str(tmp_path / "names")))
    answer = recogniser.recognise(replace(inventory.take_query().view, image=data.coffee()[..., ::-1].copy()))
    assert answer.name == "cup of coffee"
    assert answer.confidence > 0.9


def test_the_command_requires_a_recogniser(run_kod, inventory, tmp_path):
    assert "name one recogniser" in run_kod("recognise", tmp_path / "store", expect_error=True)


def test_the_command_names_the_objects_and_retries_the_unknown_ones_on_request(run_kod, inventory, tmp_path):
    def make_reply(_):
        return MUG_REPLY if len(requests) > 2 else MUG_REPLY.replace("mug", "unknown")

    with serve_recogniser(make_reply) as (url, requests):
        assert "5 asked, 3 of them named, 0 still open" in run_kod("recognise", tmp_path / "store", "--http", url)
        assert "2 asked, 2 of them named" in run_kod("recognise", tmp_path / "store", "--http", url, "--again")
    assert len(inventory.ranking(name="mug")) == 5
