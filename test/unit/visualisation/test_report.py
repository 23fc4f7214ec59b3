"""The HTML report, in a real browser."""

import json

from kod_proposals.results.run_reader import read_run_results
from kod_proposals.visualisation.report import write_report


def find_elements(browser, selector):
    return browser.find_elements("css selector", selector)


def load_image_widths(browser):
    """Load all images, including the lazy ones, and return their widths. A broken image has a width of 0."""
    return browser.execute_script("""
        const images = [...document.images];
        for (const image of images) image.loading = "eager";
        return Promise.allSettled(images.map(image => image.decode()))
            .then(() => images.map(image => image.naturalWidth));
    """)


def test_the_report_shows_every_candidate_in_order_with_its_images_and_timeline(browser, demo_run_directory):
    browser.get((demo_run_directory / "report.html").as_uri())
    candidates = read_run_results(demo_run_directory).candidates
    card_ids = browser.execute_script("return [...document.querySelectorAll('#candidates > li')].map(card => card.id)")
    assert card_ids == [f"id{candidate['id']}" for candidate in candidates]
    image_widths = load_image_widths(browser)
    assert len(image_widths) == sum(1 + len(candidate["other_views"]) for candidate in candidates)
    assert min(image_widths) > 0
    assert find_elements(browser, ".seen rect")[0].size["width"] > 0


def test_the_title_and_the_names_are_escaped(browser, demo_run_directory, tmp_path):
    markup = "<img src=x onerror=alert(1)> {{ 7 * 7 }} &amp; 杯"
    candidate = read_run_results(demo_run_directory).candidates[0] | {"name": markup, "confidence": 0.5}
    write_report(tmp_path / "report.html", markup, [candidate])
    browser.get((tmp_path / "report.html").as_uri())
    assert find_elements(browser, "h1")[0].text == markup
    assert find_elements(browser, ".name")[0].get_attribute("textContent") == f"{markup} (0.50)"


def test_the_evaluation_report_shows_the_missed_objects(browser, run_kod, demo_run_directory, demo_video, tmp_path):
    best_candidate = read_run_results(demo_run_directory).candidates[0]
    rows = [(best_candidate["frame"] + 1, 1, *best_candidate["box"]), (1, 2, 5, 440, 300, 12)]
    (tmp_path / "gt.txt").write_text("\n".join(",".join(map(str, row)) for row in rows))
    output = run_kod("eval", demo_run_directory, tmp_path / "gt.txt", "-o", tmp_path / "review", "--input", demo_video)
    assert json.loads(output)["found"] == 0.5
    browser.get((tmp_path / "review/evaluation.html").as_uri())
    assert len(find_elements(browser, "#misses img")) == 1
    assert len(find_elements(browser, "li.first")) == 1
    assert len(find_elements(browser, "img.plot")) == 3
    assert min(load_image_widths(browser)) > 0


def test_the_report_of_a_second_visit_shows_its_changes(browser, visits_directory):
    browser.get((visits_directory / "day2/report.html").as_uri())
    assert sorted(badge.text for badge in find_elements(browser, ".changes .badge")) == ["appeared", "gone", "moved"]
    assert len(find_elements(browser, ".changes img")) == 6
    assert min(load_image_widths(browser)) > 0


def test_the_map_shows_the_trajectory_and_links_to_the_cards(browser, visits_directory):
    browser.get((visits_directory / "day2/report.html").as_uri())
    assert find_elements(browser, ".plan polyline")
    find_elements(browser, ".plan .appeared circle")[0].click()
    assert "map -0." in find_elements(browser, "#candidates > li:target")[0].get_attribute("textContent")
