import asyncio
import http.client
import json
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import quote
from urllib.request import urlopen

import pytest
import uvicorn
from PIL import Image
from starlette.requests import Request
from starlette.responses import Response
from typer.testing import CliRunner

import fieldmark
from fieldmark import FieldmarkError
from fieldmark.cli.main import app
from fieldmark.web import app as web_app
from fieldmark.web.listener import address, listen, running
from fieldmark.web.middleware import SameOriginMiddleware
from fieldmark.web.server import serving_app

pytestmark = pytest.mark.xdist_group("serve")
NAMES = {"blue": "<img src=x onerror=alert(1)>", "green": "${x_1} {{y}}", "red": "Grünfink 鳥"}


@pytest.fixture(scope="module")
def served(trained, tmp_path_factory):
    """A running server that can look up no host name."""
    plain = fieldmark.load(trained)
    model = fieldmark.Model(replace(plain.bundle, classes=tuple(NAMES.values())), plain.device)
    uploads, private = tmp_path_factory.mktemp("uploads"), tmp_path_factory.mktemp("private")
    (private / "secret.txt").write_text("a secret")
    outbound, look_up = [], socket.getaddrinfo

    def only_loopback(host, *rest, **options):
        if host != "127.0.0.1":
            outbound.append(host)
            raise socket.gaierror(host)
        return look_up(host, *rest, **options)

    with pytest.MonkeyPatch.context() as patch, listen("127.0.0.1", 0) as listener:
        patch.setattr(socket, "getaddrinfo", only_loopback)
        patch.setattr(
            web_app, "TemporaryDirectory", lambda **_: tempfile.TemporaryDirectory(dir=uploads)
        )
        with running(serving_app(model, listener, max_upload_mb=0.5), listener):
            yield SimpleNamespace(
                url=address(listener),
                port=listener.getsockname()[1],
                model=model,
                uploads=uploads,
                secret=private / "secret.txt",
            )
    assert outbound == []


def ask(served, body=None, path="/predict", method="POST", **headers):
    with closing(http.client.HTTPConnection("127.0.0.1", served.port, timeout=60)) as connection:
        connection.request(method, path, body, {k.replace("_", "-"): v for k, v in headers.items()})
        response = connection.getresponse()
        return response.status, json.loads(response.read())


def test_sixteen_clients_at_once_each_get_their_own_answer(served, photos):
    paths = sorted(photos.glob("train/*/*"))[:16]
    expected = [served.model.predict(path)[0] for path in paths]
    assert len({each.confidence for each in expected}) == 16
    start = threading.Barrier(16)

    def client(number):
        start.wait()
        evidence = "true" if number % 2 else "false"
        return ask(served, paths[number].read_bytes(), f"/predict?evidence={evidence}")

    with ThreadPoolExecutor(16) as pool:
        for number, (status, answer) in enumerate(pool.map(client, range(16))):
            assert (status, answer["label"]) == (200, NAMES[paths[number].parent.name])
            assert answer["confidence"] == pytest.approx(expected[number].confidence, abs=1e-7)
            assert set(answer) - set(expected[number].to_dict()) == (
                {"photo", "evidence"} if number % 2 else set()
            )
    assert list(served.uploads.iterdir()) == []


def test_an_upload_leaves_nothing_in_the_feature_store(served, photos, cache_folder):
    photo = photos / "test/red/0.png"
    for query in ("", "?evidence=true"):
        assert ask(served, photo.read_bytes(), f"/predict{query}")[0] == 200
    assert list(cache_folder.iterdir()) == []
    served.model.predict(photo)  # whereas the features of a file are stored there
    assert list(cache_folder.iterdir())


@pytest.mark.filterwarnings("ignore:Image size")
def test_bad_uploads_get_a_clear_error_and_the_server_goes_on(served, photos, tmp_path):
    good = (photos / "test/red/0.png").read_bytes()
    Image.new("1", (12_000, 11_000)).save(tmp_path / "vast.png")
    for request, status, message in [
        ({"body": b""}, 400, "is empty"),
        ({"body": b"not a photo"}, 400, "not a photo in a known format"),
        ({"body": good[:900]}, 400, "cut short"),
        ({"body": (tmp_path / "vast.png").read_bytes()}, 400, "120 million pixels"),
        ({"body": bytes(500_001)}, 413, "larger than 0.5 MB"),
        ({"body": bytes(20_000_000), "connection": "close"}, 413, "larger than 0.5 MB"),
        ({"body": iter([bytes(100_000)] * 6)}, 413, "larger than 0.5 MB"),  # of no stated length
        ({"body": good, "content_type": "multipart/form-data"}, 415, "--data-binary"),
        ({"body": good, "path": "/predict?top=0"}, 400, "top=N"),
        ({"body": good, "path": "/predict?tpo=1"}, 400, "top=N"),
    ]:
        found, answer = ask(served, **request)
        assert found == status
        assert message in answer["error"]
        assert str(served.uploads) not in answer["error"]
    assert len(ask(served, good, "/predict?top=2")[1]["top"]) == 2
    assert list(served.uploads.iterdir()) == []


def test_a_stalled_upload_holds_its_place_only_for_a_while(served, photos, monkeypatch):
    good = (photos / "test/red/0.png").read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(web_app, "UPLOAD_SECONDS", 0.05)
        assert ask(served, b"half", content_length="8")[0] == 408
    monkeypatch.setattr(web_app, "MAX_WAITING", 1)
    with closing(http.client.HTTPConnection("127.0.0.1", served.port, timeout=60)) as stalled:
        stalled.request("POST", "/predict", good[:9], {"Content-Length": len(good)})
        while not any(served.uploads.iterdir()):
            time.sleep(0.01)
        assert ask(served, good)[0] == 503
        stalled.send(good[9:])
        assert stalled.getresponse().status == 200
    assert ask(served, good)[0] == 200


def test_no_route_reads_a_file_or_fetches_an_address(served, photos):
    with socket.create_server(("127.0.0.1", 0)) as mock:
        for target in (str(served.secret), str(photos / "test/red/0.png"), address(mock)):
            climb = "../" * 20 + target
            for path in ("static/", ""):
                for tail in (target, climb, quote(climb, safe="")):
                    assert ask(served, path=f"/{path}{tail}", method="GET")[0] == 404
            assert ask(served, target.encode())[0] == 400
        mock.setblocking(False)
        with pytest.raises(BlockingIOError):
            mock.accept()


def test_there_is_no_other_route_or_method(served):
    for method, path in [
        *(("GET", path) for path in ("/predict", "/docs", "/redoc", "/openapi.json", "/static")),
        *(("POST", path) for path in ("/", "/predict/", "/upload", "/static/drop.js")),
    ]:
        status, answer = ask(served, b"{}", path, method)
        assert (status, answer["error"]) == (404, "There is only the page at / and POST /predict.")


def test_other_sites_cannot_use_it_through_a_browser(served, photos):
    good = (photos / "test/red/0.png").read_bytes()
    assert ask(served, good, origin="http://elsewhere.invalid")[0] == 403
    assert ask(served, good, host="elsewhere.invalid")[0] == 403
    for host in ("localhost:9", "[::1]:9"):
        assert ask(served, good, host=host, origin=f"http://{host}")[0] == 200


def test_a_server_opened_to_others_answers_to_any_name():
    sent = []

    async def send(message):
        sent.append(message)

    scope = {"type": "http", "method": "GET", "path": "/", "headers": [(b"host", b"lab.invalid")]}
    asyncio.run(SameOriginMiddleware(Response(), local_only=False)(scope, None, send))
    assert sent[0]["status"] == 200


def test_the_page_labels_photos_and_asks_no_other_site(served, photos, tmp_path, browser):
    (tmp_path / "broken.jpg").write_text("not a photo")
    (tmp_path / "huge.jpg").write_bytes(bytes(5_000_000))
    page, requests, errors = browser.new_page(), [], []
    page.set_default_timeout(90_000)
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda line: line.type == "error" and errors.append(line.text))
    policy = page.goto(served.url).headers["content-security-policy"]
    assert policy.startswith("default-src 'none'")
    assert "unsafe" not in policy
    text = page.inner_text("body")
    assert "knows 3 classes. Photos may have up to 0.5 MB each" in text
    assert all(note in text for note in served.model.notes)
    good = sorted(photos.glob("test/*/0.png"))
    page.set_input_files("input[type=file]", good)
    page.locator("article h2").nth(2).wait_for()
    assert page.locator("article h2").all_inner_texts() == list(NAMES.values())
    pictures = page.locator("article img").all()
    assert len(pictures) == 6
    assert all(each.evaluate("i => i.decode().then(() => i.naturalWidth)") for each in pictures)
    assert errors == []
    assert served.model.rule.calibration.unknown_below is None
    assert page.locator("article .caveat").count() == 3

    page.set_input_files("input[type=file]", sorted(tmp_path.glob("*.jpg")))
    page.locator(".failure").nth(1).wait_for()
    broken, huge = page.locator(".failure").all_inner_texts()
    assert "not a photo" in broken
    assert "larger than 0.5 MB" in huge

    answer = served.model.predict(good[0])[0].to_dict()
    for change, doubts in [
        ({"unknown": False, "candidates": ["a"]}, []),
        ({"unknown": False, "candidates": ["a", "b"]}, ["Not sure: it could be a, b."]),
        ({"unknown": False, "candidates": []}, ["Not sure: no class is likely enough."]),
    ]:
        reply = answer | change | {"label": json.dumps(change)}
        page.route("**/predict?*", lambda call, _, reply=reply: call.fulfill(json=reply))
        page.set_input_files("input[type=file]", good[0])
        card = page.locator("article", has=page.get_by_text(reply["label"]))
        card.wait_for()
        assert card.locator(".doubt").all_inner_texts() == doubts

    page.route("**/predict?*", lambda call: call.fulfill(json=answer | {"unknown": True}))
    page.set_input_files("input[type=file]", good[0])
    assert page.locator(".unknown h2").inner_text() == "Unknown"
    assert "none of the classes" in page.locator(".unknown .doubt").inner_text()
    assert page.locator(".unknown .guess").count() == 3

    page.set_viewport_size({"width": 320, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 320
    assert [url for url in requests if not url.startswith((served.url, "data:", "blob:"))] == []


def test_a_model_that_flags_unknown_photos_has_no_caveat(served):
    calibration = served.model.bundle.calibration.at(unknown_rate=0.3)
    model = fieldmark.Model(
        replace(served.model.bundle, calibration=calibration), served.model.device
    )
    with listen("127.0.0.1", 0) as listener, running(serving_app(model, listener, 1), listener):
        assert b"caveat" not in urlopen(address(listener)).read()
    assert b"caveat" in urlopen(served.url).read()


DROP = """count => {
    const dataTransfer = new DataTransfer();
    for (let n = 0; n < count; n++) dataTransfer.items.add(new File(["photo"], n + ".jpg"));
    const options = { dataTransfer, bubbles: true, cancelable: true };
    const heading = document.querySelector("h1");
    return ["dragover", "drop"].map(type => heading.dispatchEvent(new DragEvent(type, options)));
}"""


def test_the_page_works_behind_a_proxy_and_loses_no_photo(served, photos, browser):
    good, state, resume = (photos / "test/red/0.png").read_bytes(), ["up"], threading.Event()
    answer = json.dumps(ask(served, good)[1]).encode()

    async def proxy(scope, receive, send):
        """As the manual says, and under a path of its own."""
        body = await Request(scope, receive).body()
        if state[0] == "stalled":
            await asyncio.to_thread(resume.wait)
        if state[0] != "up":
            response = Response("<h1>Bad gateway</h1>", 502)
        elif body == b"photo":
            response = Response(answer)
        else:
            assert scope["path"].startswith("/moths/")
            url = served.url + scope["path"].removeprefix("/moths")
            with urlopen(urllib.request.Request(url, body or None, {"Host": "localhost"})) as found:
                response = Response(found.read(), headers=dict(found.headers.items()))
        await response(scope, receive, send)

    with listen("127.0.0.1", 0) as listener, running(proxy, listener), ExitStack() as stack:
        stack.callback(resume.set)
        page = browser.new_page()
        page.clock.install()
        page.goto(f"{address(listener)}/moths/")
        style = page.evaluate("({...getComputedStyle(document.querySelector('.drop'))})")
        assert style["borderTopStyle"] == "dashed"  # which takes both style sheets
        page.set_input_files("input[type=file]", photos / "test/red/0.png")
        assert page.locator("article h2").inner_text() == NAMES["red"]

        state[0] = "stalled"
        with page.expect_request("**/predict?*"):
            assert page.evaluate(DROP, 2) == [False, False]  # the browser does not open them
        page.clock.fast_forward(91_000)
        page.get_by_text("has not answered for 90 seconds").nth(1).wait_for()
        state[0] = "down"
        resume.set()
        page.get_by_text("Try again").first.click()
        page.get_by_text("answered with status 502").nth(1).wait_for()
        state[0] = "up"
        page.get_by_text("Try again").first.click()
        page.get_by_text("3 of 3 answered").wait_for()
    page.evaluate(DROP, 1)
    page.get_by_text("Cannot reach the server").wait_for()
    assert page.get_by_text("Try again").count() == 1
    page.evaluate(DROP, 201)
    assert page.locator("article").count() == 205


def test_the_documented_client_runs(served, photos, tmp_path):
    page = (Path(__file__).parents[2] / "docs/serving.md").read_text()
    (code,) = re.findall(r"(?s)```python\n(.*?)```", page)
    Image.open(photos / "test/red/0.png").save(tmp_path / "new.jpg")
    command = [
        sys.executable,
        "-X",
        "utf8",
        "-c",
        code.replace("http://127.0.0.1:7860", served.url),
    ]
    assert subprocess.check_output(command, cwd=tmp_path).decode().startswith(NAMES["red"])


def test_the_command_listens_on_loopback_until_ctrl_c(trained, monkeypatch):
    hosts = []

    def interrupted(self, sockets):
        hosts.append(sockets[0].getsockname()[0])
        raise KeyboardInterrupt

    monkeypatch.setattr(uvicorn.Server, "run", interrupted)
    result = CliRunner().invoke(app, ["serve", str(trained.folder), "--port", "0"])
    assert (result.exit_code, hosts) == (0, ["127.0.0.1"])
    assert "http://127.0.0.1:" in result.stderr


def test_bad_settings_are_refused(served, trained):
    for settings, message in [
        ({"port": served.port}, "Choose another --port"),
        ({"port": 70_000}, "0 to 65535"),
        ({"max_upload_mb": 0}, "above 0"),
    ]:
        with pytest.raises(FieldmarkError, match=message):
            fieldmark.serve(trained, **settings)
