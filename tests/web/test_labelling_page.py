"""The labelling page in Chromium, and its routes."""

import json
import shutil
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import numpy as np
import pytest
from playwright.sync_api import expect

import fieldmark
from tests.photo_sets import COLOURS, write_photo
from tests.web.servers import labelling_server

pytestmark = pytest.mark.xdist_group("labelling-page")
NAMES = {"blue": "<img src=x onerror=alert(1)>", "green": "__proto__", "red": "Grünfink & '鳥'"}
HINTS = ".guess, .chance, [aria-selected=true]"
READY = "#confirm[aria-disabled=false]"


@pytest.fixture
def start(tmp_path, tiny):
    """start(known): a Labelling of 3 x 20 photos, with labels for `known` of each colour."""
    rng = np.random.default_rng(0)
    for name, colour in COLOURS.items():
        for number in range(20):
            write_photo(tmp_path / "heap" / f"{name}-{number}.png", colour, rng)
    encoder = {key: tiny["cnn"][key] for key in ("backbone", "architecture", "size", "device")}

    def start(known, photos="heap", **options):
        labelling = fieldmark.Labelling(tmp_path / photos, tmp_path / "out", **encoder, **options)
        stack.enter_context(labelling).wait()
        for colour, name in NAMES.items() if known else ():
            labelling.assign({tmp_path / f"heap/{colour}-{n}.png": name for n in range(known)})
        labelling.suggest(1)  # waits for the fit
        return labelling

    with ExitStack() as stack:
        yield start


@contextmanager
def tabs(browser, width=1000, height=560):
    """A browser profile whose pages must raise no error and ask no other site."""
    context, faults = browser.new_context(viewport={"width": width, "height": height}), []
    context.set_default_timeout(30_000)
    expect.set_options(timeout=30_000)
    # The page waits for people to look at photos. Here they look when `glance` says so.
    context.add_init_script("window.now = 0; performance.now = () => window.now")
    context.on("weberror", lambda event: faults.append(event.error))
    context.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
    context.on("request", lambda each: "//127.0.0.1:" in each.url or faults.append(each.url))
    with context:
        yield context
    assert faults == []


def visit(context, url):
    page = context.new_page()
    page.goto(url)
    return page


def glance(page, ready=READY):
    page.wait_for_selector(ready)
    page.evaluate("window.now += 1000")


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def name_as(page, name):
    press(page, "/")
    page.fill("#picker input", name)
    press(page, "Enter")


def confirm(page):
    glance(page)
    with page.expect_response("**/api/answers"):
        press(page, "Enter")


def shown(page):
    page.wait_for_selector(READY)
    return page.locator(".tile img").evaluate_all("images => images.map(image => image.alt)")


def colour_of(path):
    return Path(path).name.partition("-")[0]


class TestInChromium:
    def test_a_page_is_corrected_confirmed_and_undone_by_keys(self, start, browser):
        labelling = start(10)
        before = labelling.labels
        with labelling_server(labelling) as url, tabs(browser) as context:
            page = visit(context, url)
            paths = shown(page)
            suggested = NAMES[colour_of(paths[0])]
            other = next(name for name in NAMES.values() if name != suggested)
            expect(page.locator("#title .guess bdi")).to_have_text(suggested)
            expect(page.locator("#aside img")).to_have_count(4)
            assert set(page.locator("#class-list bdi").all_text_contents()) == {*NAMES.values()}

            press(page, "ArrowRight", "Shift+ArrowRight")
            glance(page)
            press(page, "Enter")  # asks for their name, and does not confirm them as suggested
            page.keyboard.type("new <b>kind")
            press(page, "Enter", "ArrowRight", "0", "ArrowRight", "-", "ArrowRight")
            name_as(page, other)
            press(page, "ArrowRight", "0", "Control+z")
            marks = ["new <b>kind"] * 2 + ["None of these", "Skipped", other]
            page.reload()
            expect(page.locator(".marks .pill")).to_have_text(marks)
            assert labelling.labels == before

            glance(page)
            page.keyboard.down("Enter")
            expect(page.locator("#saving")).to_have_text("Saved")
            step = labelling.step
            assert not set(shown(page)) & set(paths)
            glance(page)
            page.keyboard.down("Enter")  # still held
            page.keyboard.up("Enter")
            given = dict.fromkeys(paths[:2], "new <b>kind") | {paths[4]: other}
            assert labelling.labels == before | dict.fromkeys(paths[5:], suggested) | given
            assert (labelling.status().none, labelling.status().skipped) == (1, 1)

            confirm(page)
            unseen = shown(page)
            press(page, "Enter", "Enter")
            assert shown(page) == unseen
            expect(page.locator("#saving")).to_have_text("Saved")
            assert labelling.step == step + 1

            page.reload()
            page.wait_for_selector(READY)
            replaced = page.query_selector(".tile")
            press(page, "Control+z")
            replaced.wait_for_element_state("hidden")
            press(page, "Control+z")
            expect(page.locator(".marks .pill")).to_have_text(marks)
            assert shown(page) == paths
            assert labelling.labels == before

    def test_answers_outlive_a_lost_reply_a_restart_and_another_tab(self, start, browser):
        labelling = start(10)
        with tabs(browser) as context:
            with labelling_server(labelling) as url:
                first, second = visit(context, url), visit(context, url)
                paths, step = shown(first), labelling.step
                assert shown(second) == paths
                first.route("**/api/answers", lambda route: (route.fetch(), route.abort()))
                glance(first)
                press(first, "Enter")
                expect(first.locator("#saving")).to_have_text("Not saved")
                first.unroute_all(behavior="wait")
                expect(first.locator("#saving")).to_have_text("Saved")
                assert labelling.step == step + 1

                second.locator(".tile").first.click()
                name_as(second, "mine")
                confirm(second)
                expect(second.get_by_role("alertdialog")).to_contain_text("answered 1 photo")
                assert "mine" not in labelling.classes
                second.get_by_role("button", name="Use mine").click()
                expect(second.locator("#saving")).to_have_text("Saved")
                assert labelling.labels[paths[0]] == "mine"
                second.close()
                unsaved = shown(first)

            glance(first)
            press(first, "Enter")
            expect(first.locator("#banner")).to_contain_text(f"keeps {len(unsaved)} unsaved")
            first.close()
            assert not labelling.labels.keys() & unsaved
            with labelling_server(labelling, port=int(url.rpartition(":")[2])):
                expect(visit(context, url).locator("#saving")).to_have_text("Saved")
                assert labelling.labels.keys() >= set(unsaved)

    def test_from_no_label_to_the_end_on_a_narrow_screen(self, start, browser, tmp_path):
        rows = [f"heap/red-{n}.png,{n // 2},4,4,30,30" for n in range(6)]
        (tmp_path / "boxes.csv").write_text("\n".join(["image,group,xmin,ymin,xmax,ymax", *rows]))
        labelling = start(0, "boxes.csv")
        with labelling_server(labelling) as url, tabs(browser, 320, 700) as context:
            page, held = context.new_page(), []
            page.route("**/photos/**", lambda route: held.append(route))
            page.goto(url, wait_until="domcontentloaded")
            expect(page.locator("#title")).to_have_text("What are these?")
            expect(page.locator(".tile.stack .i-box")).to_have_count(3)
            coins = ["20 cent coin", "2 cent coin", "2 coin"]  # each matches those before it
            for tile, coin in zip(page.locator(".tile").all(), coins, strict=True):
                tile.click()
                page.keyboard.type(coin)
                press(page, "Enter")
            expect(page.locator(".marks")).to_have_text(coins)
            press(page, "Alt+0")
            expect(page.locator(".marks")).to_have_text(["None of these"] * 3)
            page.get_by_role("button", name="Name", exact=True).click()
            page.fill("#picker input", "fox")
            page.get_by_role("option", name="New class").click()
            glance(page, ".tile")
            press(page, "Enter")  # before any photo has loaded
            page.get_by_role("button", name="Zoom").click()
            expect(page.locator("#zoom .members button")).to_have_count(2)
            assert page.get_attribute("#zoom .stage img", "src").endswith("whole=true")
            page.get_by_role("button", name="Close").click()
            assert labelling.labels == {}

            broken = page.locator(".tile img").last.get_attribute("src")
            page.route(f"**/{broken}", lambda route: route.abort())
            for route in held:
                route.abort() if route.request.url.endswith(broken) else route.continue_()
            for part in page.locator(".tile, #confirm, nav, #open-help").all():
                expect(part).to_be_in_viewport(ratio=0.99)
            confirm(page)
            expect(page.locator("#empty h2")).to_have_text("Only skipped photos are left")
            assert list(labelling.labels.values()) == ["fox"] * 4

            page.get_by_role("link", name="Audit").click()
            expect(page.locator("#audit-start")).to_be_disabled()
            labelling.assign(dict.fromkeys(labelling.page(skipped=True), "fox"))
            expect(page.locator("#audit-advice")).to_contain_text("nothing is left to audit")

    def test_classes_are_managed_and_a_doubted_label_is_put_right(self, start, browser, tmp_path):
        labelling = start(8)
        labelling.assign({(odd := str(tmp_path / "heap/red-9.png")): NAMES["blue"]})
        with labelling_server(labelling) as url, tabs(browser, 1200) as context:
            page = visit(context, f"{url}/#review")
            assert shown(page) == [odd]
            expect(page.locator(".tile .person")).to_have_text(NAMES["blue"])
            expect(page.locator(".tile .guess bdi")).to_have_text(NAMES["red"])
            press(page, "+")
            expect(page.locator(".candidate").first.locator("img")).to_have_count(3)
            name_as(page, NAMES["red"])
            press(page, "Escape")
            confirm(page)
            expect(page.locator("#empty h2")).to_have_text("No label is in doubt")
            assert labelling.labels[odd] == NAMES["red"]

            page.keyboard.type(",<i>\n")
            expect(page.locator(".class:not(.add)", has_text="<i>")).to_be_visible()
            page.keyboard.type("proto\n")
            expect(page.locator("#class-title")).to_have_text("__proto__")
            page.fill("#class-name", "moss")
            press(page, "Enter")
            page.locator(".class", has_text="moss").click()
            page.click("#class-merge")
            page.get_by_role("option", name="<i>").click()
            page.get_by_role("button", name="Merge", exact=True).click()
            page.locator(".class", has_text="<i>8").click()
            page.click("#class-browse")
            expect(page.locator("#title .person")).to_have_text("<i>")
            assert {*map(colour_of, shown(page))} == {"green"}
            assert labelling.classes == [NAMES["blue"], NAMES["red"], "<i>"]
            press(page, "ArrowRight", ".")
            expect(page.locator("#title")).to_have_text("Similar photos")
            assert colour_of(shown(page)[0]) == "green"
            press(page, *["Shift+Tab"] * 4, "Enter")  # past no class
            expect(page.locator("#audit")).to_be_focused()

    def test_an_audit_shows_no_guess_and_leads_to_sorting(self, start, browser):
        def train_until_cancelled(callback, budget):
            while True:
                callback.on_progress(f"Training for {budget}", 1, 2)
                time.sleep(0.01)

        labelling = start(8)
        labelling.train = train_until_cancelled
        with labelling_server(labelling) as url, tabs(browser) as context:
            page, asked = context.new_page(), []
            page.on("request", lambda request: asked.append(request.url.rpartition("/")[2]))
            page.goto(f"{url}/#audit")
            page.select_option("#audit-error", "")
            page.click("#audit-start")
            expect(page.locator("#audit .option")).to_have_count(3)
            names = page.locator("#audit .option bdi").all_text_contents()
            for _ in range(5):
                glance(page, "#audit-question[aria-busy=false]")
                assert page.locator("#audit .option bdi").all_text_contents() == names
                expect(page.locator(f":is({HINTS}):visible")).to_have_count(0)
                name = NAMES[colour_of(page.get_attribute("#audit .stage img", "alt"))]
                with page.expect_response("**/api/answers"):
                    press(page, *[str(names.index(name) + 1)] * 2)
            press(page, "Escape")
            result = labelling.status().audit
            assert (result.answered, result.wrong) == (5, 0)
            expect(page.locator(".bound")).to_have_text(str(result))
            assert "likely" not in asked

            page.get_by_role("link", name="Finish").click()
            page.get_by_role("button", name="Train").click()
            expect(page.locator("#train .doing")).to_have_text("Training for 10m: 1 of 2")
            page.get_by_role("button", name="Cancel").click()
            page.wait_for_selector("#train .cancelled")
            page.get_by_role("button", name="Sort").click()
            expect(page.locator("#sort .done")).to_contain_text(str(labelling.out))


def test_the_routes_refuse_what_the_page_would_not_send(start, tmp_path):
    labelling = start(1)
    (photo,), step = labelling.suggest(1), labelling.step

    def ask(route, body=None, **headers):
        data = None if body is None else json.dumps(body).encode()
        request = Request(f"{url}/{route}", data, {"Content-Type": "application/json", **headers})
        try:
            with urlopen(request) as response:
                return response.status
        except HTTPError as error:
            with error:
                return error.code

    def answers(number, label):
        return {"request": "a", "answers": [{"photo": number, "label": label}]}

    with labelling_server(labelling) as url:
        for route, body in [
            ("page", {"count": 10**6}),
            ("page", {"label": "absent"}),
            ("answers", answers(photo.path, "oak")),
            ("answers", answers(10**9, "oak")),
            ("answers", answers(photo.id, " ")),
            ("answers", answers(photo.id, "\ud800")),
            ("undo", {"steps": [10**9]}),
            ("train", {"out": str(tmp_path / "elsewhere")}),
            ("sort", {"max_error": float("nan")}),
        ]:
            assert ask(f"api/{route}", body) == 400, body
        assert ask("api/add-class", {"name": "x" * 2**20}) == 413
        assert ask("api/answers", answers(photo.id, "oak"), **{"X-Labelling": "another"}) == 412
        assert labelling.step == step

        folder = f"photos/{labelling.id}"
        assert ask(f"{folder}/{photo.id}/0/small") == 200
        assert ask(f"photos/another/{photo.id}/0/small") == 404
        for path in (f"{photo.id}/1/small", f"{photo.id}/-1/small", f"{10**30}/0/small"):
            assert ask(f"{folder}/{path}") == 404
        shutil.rmtree(tmp_path / "heap")
        assert ask(f"{folder}/{photo.id}/0/medium") == 404
