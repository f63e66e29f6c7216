"""The report's charts, used in Chromium with a mouse and with a finger."""

import json
import math
import os
import shutil

import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from tests.support import cli

MARKUP = "<b>x&amp;<a href='x'>%{x}"
LOSS = '[aria-label="loss"]'
PHONE = {"viewport": {"width": 390, "height": 844}, "has_touch": True, "is_mobile": True}
DESKTOP = {"viewport": {"width": 1280, "height": 900}}


def loss_at(step, floor):
    return floor + 310 * 0.9**step + 10 / (step + 100)


def write_run(folder, batch, floor):
    (folder / "pictures").mkdir(parents=True)
    Image.new("L", (8, 8)).save(folder / "pictures/digits.png")
    lines = []
    for step in range(1, 201):
        clock = {"steps": step, "samples": batch * step, "epochs": step / 50}
        metrics = {"loss": loss_at(step, floor), "spike": None if step == 99 else 1.0, "lr": 0.002, "gain": step - 9}
        lines.append({"clock": clock, "split": "train", "metrics": metrics, "timing": {"compute_seconds": 3.0 * step}})
        if step % 50 == 0:
            metrics = {"loss": floor + 100 / step, "perplexity": 99.0, "accuracy": step / 250 + 0.1 / floor}
            lines.append({"clock": clock, "split": "validation", "metrics": metrics})
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    summary = {"status": "finished", "clock": clock, "best": lines[-1], "goal": "max accuracy"}
    (folder / "summary.json").write_text(json.dumps(summary | {"seconds": {"total": 700, "compute": 600, "data": 50}}))


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if path is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("needs chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--host-resolver-rules=MAP * ~NOTFOUND"])


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    write_run(folder / "low", 10, floor=1)
    write_run(folder / MARKUP, 20, floor=3)
    cli("report", folder / "low", folder / MARKUP, "--out", folder)
    return folder / "report.html"


def opened(browser, report, device):
    with browser.new_context(offline=True, **device) as context:
        page, problems = context.new_page(), []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.on("request", lambda request: request.url.startswith(("file:", "data:")) or problems.append(request.url))
        page.goto(report.as_uri())
        page.wait_for_selector(f"{LOSS} .trace")
        yield page
        assert not problems


@pytest.fixture(scope="module")
def desktop(browser, report):
    yield from opened(browser, report, DESKTOP)


@pytest.fixture(scope="module")
def phone(browser, report):
    yield from opened(browser, report, PHONE)


def axis(page, name):
    return page.locator(f"{LOSS} .plot").evaluate(f"plot => plot.layout.{name}axis")


def place(page, x, y):
    """Return where the chart shows a point, in the window."""
    page.locator(LOSS).scroll_into_view_if_needed()
    box, across, up = page.locator(f"{LOSS} .nsewdrag").first.bounding_box(), axis(page, "x"), axis(page, "y")
    (left, right), (low, high) = across["range"], up["range"]
    y = math.log10(y) if up["type"] == "log" else y
    return box["x"] + box["width"] * (x - left) / (right - left), box["y"] + box["height"] * (high - y) / (high - low)


def label(page, chart=LOSS):
    return page.locator(f"{chart} .hovertext")


def test_pointing_gives_the_value_of_the_run_that_is_pointed_at(desktop):
    desktop.mouse.move(*place(desktop, 1000, 2))
    expect(label(desktop)).to_have_text("2low, validationstep 1001,000 samples, 5 minutes")
    desktop.mouse.move(*place(desktop, 1000, 5))
    expect(label(desktop)).to_contain_text(f"5{MARKUP}, validationstep 50")
    desktop.mouse.move(*place(desktop, 200, loss_at(20, 1)))
    expect(label(desktop)).to_contain_text(f"{loss_at(20, 1):.7g}low, trainstep 20")


def test_a_star_marks_the_best_validation(desktop):
    stars = "plot => plot.data.filter(each => each.marker.symbol == 'star').map(each => [each.x, each.y])"
    assert desktop.locator(f"{LOSS} .plot").evaluate(stars) == [[[2000], [1.5]], [[4000], [3.5]]]


def test_the_axis_may_be_steps_time_or_samples(desktop):
    for choice, title, end in (("steps", "steps", 200), ("seconds", "minutes", 10), ("samples", "samples", 4000)):
        desktop.check(f"[name=axis][value={choice}]")
        expect(desktop.locator(f"{LOSS} .xtitle")).to_have_text(title)
        assert end <= axis(desktop, "x")["range"][1] < 1.15 * end


def test_hiding_a_run_rescales_the_axes_and_the_legend(desktop):
    keys = desktop.locator(f"{LOSS} .legend label:visible")
    expect(keys).to_have_text(["low, train", "low, validation", f"{MARKUP}, train", f"{MARKUP}, validation"])
    desktop.uncheck("#show1")
    expect(keys).to_have_count(2)
    assert axis(desktop, "x")["range"][1] < 2300
    keys.first.click()
    assert 10 ** axis(desktop, "y")["range"][1] < 4
    keys.first.click()
    desktop.check("#show1")


def test_a_drag_enlarges_the_tail_of_a_loss(desktop):
    desktop.uncheck(f"{LOSS} .log")
    assert axis(desktop, "y")["range"][1] > 280
    desktop.mouse.move(*place(desktop, 2500, 150))
    desktop.mouse.down()
    desktop.mouse.move(*place(desktop, 3900, 150), steps=3)
    desktop.mouse.up()
    expect(desktop.locator(f"{LOSS} .reset")).to_be_visible()
    low, high = axis(desktop, "y")["range"]
    assert 2.9 < low < 3.04 and 3.66 < high < 3.8
    desktop.click(f"{LOSS} .reset")
    assert axis(desktop, "y")["range"][1] > 280
    desktop.check(f"{LOSS} .log")


def test_the_stars_outlast_a_zoom_and_a_hidden_curve(desktop):
    desktop.mouse.move(*place(desktop, 1500, 20))
    desktop.mouse.down()
    desktop.mouse.move(*place(desktop, 4100, 20), steps=3)
    desktop.mouse.up()
    key = desktop.locator(f"{LOSS} .legend label").first
    key.click()
    stars = """plot => [...plot.querySelectorAll('.trace')]
        .filter(each => each.__data__[0].trace.marker?.symbol == 'star')
        .map(each => each.querySelector('.point').getBoundingClientRect().width > 0)"""
    assert desktop.locator(f"{LOSS} .plot").evaluate(stars) == [True, True]
    key.click()
    desktop.click(f"{LOSS} .reset")


def test_a_constant_has_an_axis_of_its_own_size_and_a_log_axis_says_what_it_drops(desktop):
    for name in ("lr", "gain"):
        desktop.locator(f'[aria-label="{name}"]').scroll_into_view_if_needed()
        desktop.wait_for_selector(f'[aria-label="{name}"] .trace', state="attached")
    assert desktop.locator('[aria-label="lr"] .plot').evaluate("plot => plot.layout.yaxis.range") == [0.001, 0.003]
    expect(desktop.locator('[aria-label="gain"] .dropped')).to_be_hidden()
    desktop.check('[aria-label="gain"] .log')
    expect(desktop.locator('[aria-label="gain"] .dropped')).to_be_visible()


def test_the_winner_is_marked_and_the_runs_can_be_sorted(desktop):
    expect(desktop.locator("#runs .winner th")).to_have_text("low")
    for names in ([MARKUP, "low"], ["low", MARKUP]):
        desktop.locator("#runs thead th", has_text="accuracy").click()
        expect(desktop.locator("#runs tbody th")).to_have_text(names)


def test_printed_charts_do_not_overlap(browser, report):
    for page in opened(browser, report, DESKTOP):
        page.evaluate("dispatchEvent(new Event('beforeprint'))")
        page.emulate_media(media="print")
        page.evaluate("document.body.style.width = '700px'")
        fits = "figures => figures.map(each => each.querySelector('svg').clientWidth <= each.clientWidth)"
        assert all(page.locator(".chart").evaluate_all(fits))


def test_a_value_that_was_not_finite_is_marked_and_small_pictures_are_sharp(desktop):
    spike = '[aria-label="spike"]'
    desktop.locator(spike).scroll_into_view_if_needed()
    desktop.locator(f"{spike} .point").first.hover(force=True)
    expect(label(desktop, spike)).to_contain_text("not finitelow, trainstep 99")
    expect(desktop.locator("img").first).to_have_css("image-rendering", "pixelated")


def test_a_phone_shows_every_score(phone):
    assert phone.evaluate("document.documentElement.scrollWidth") <= 390
    for name in ("accuracy", "loss", "perplexity", "steps"):
        expect(phone.locator(f"#runs [data-name={name}]").last).to_be_in_viewport(ratio=1)


def test_a_tap_gives_a_value_and_a_finger_zooms_on_request(phone):
    phone.touchscreen.tap(*place(phone, 1000, 2))
    expect(label(phone)).to_contain_text("2low, validationstep 100")
    phone.tap("#zoom")
    phone.touchscreen.tap(*place(phone, 1000, 5))
    expect(label(phone)).to_contain_text("validationstep 50")
    finger = phone.context.new_cdp_session(phone)
    for kind, samples in (("Start", [2500]), ("Move", [3000]), ("Move", [3900]), ("End", [])):
        points = [dict(zip("xy", place(phone, x, 20), strict=True)) for x in samples]
        finger.send("Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": points})
    expect(phone.locator(f"{LOSS} .reset")).to_be_visible()
    assert axis(phone, "x")["range"] == pytest.approx([2500, 3900], abs=40)
    phone.tap("#zoom")
    phone.touchscreen.tap(*place(phone, 3000, 3 + 100 / 150))
    expect(label(phone)).to_contain_text("validationstep 150")
    assert axis(phone, "x")["range"] == pytest.approx([2500, 3900], abs=40)
