import http.client
import json
import mimetypes
import re
import signal
import socket
import sys
import webbrowser
from contextlib import closing
from importlib.util import find_spec
from urllib.parse import urlsplit

import pytest
from starlette.responses import HTMLResponse
from typer.testing import CliRunner

import fieldmark
from benchmarks.label_command import NAMES, KillTrial
from fieldmark import FieldmarkError
from fieldmark.cli.main import app
from fieldmark.web import server
from fieldmark.web.listener import address, listen, running
from tests.web.servers import labelling_server

pytestmark = pytest.mark.xdist_group("label-server")
TOKEN = "a-token-of-some-length"


@pytest.fixture(scope="module")
def backbone(tiny):
    return {key: tiny["cnn"][key] for key in ("backbone", "architecture", "size")}


@pytest.fixture(scope="module")
def labelling(photos, backbone, tmp_path_factory):
    with fieldmark.Labelling(photos, tmp_path_factory.mktemp("labels"), **backbone) as labelling:
        labelling.wait()
        yield labelling


@pytest.fixture(autouse=True)
def _no_token(monkeypatch):
    monkeypatch.delenv("FIELDMARK_TOKEN", raising=False)


def ask(url, path, body=None, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    with closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=60)) as connection:
        method, content = ("GET", None) if body is None else ("POST", json.dumps(body))
        connection.request(method, path, content, {"content-type": "application/json", **headers})
        response = connection.getresponse()
        response.content = response.read()
        return response


def photo_path(labelling):
    return f"/photos/{labelling.id}/{labelling.suggest(1)[0].id}/0/small"


def flags(backbone):
    return [f"--{key}={value}" for key, value in backbone.items()]


def test_with_a_token_every_route_needs_it(labelling):
    routes = dict.fromkeys(("/", "/static/api.js", "/api/status", photo_path(labelling)))
    routes["/api/page"] = {}
    with labelling_server(labelling, TOKEN) as url:
        opened = ask(url, f"/?token={TOKEN}")
        assert (opened.status, opened.getheader("location")) == (303, "./")
        cookie, *attributes = opened.getheader("set-cookie").split("; ")
        assert {"HttpOnly", "SameSite=lax"} <= set(attributes)
        for path, body in routes.items():
            assert ask(url, path, body, cookie=cookie).status == 200
            assert ask(url, path, body, authorization=f"Bearer {TOKEN}").status == 200
            for wrong in ("", TOKEN[:-1], f"{TOKEN}x", "é"):
                given = {"cookie": cookie.replace(TOKEN, wrong), "authorization": f"Bearer {wrong}"}
                assert ask(url, path, body, **given).status == 401
        for path in ("/absent", "/?token=%ff", "/?token=", f"/api/status?token={TOKEN}"):
            refused = ask(url, path)
            assert (refused.status, refused.getheader("set-cookie")) == (401, None)
            assert b"Open the whole link" in refused.content


def test_a_token_is_made_unless_the_server_is_on_loopback(monkeypatch):
    assert server.choose_token(None, on_loopback=True) is None
    made = {server.choose_token(None, on_loopback=False) for _ in range(9)}
    assert len(made) == 9
    assert all(server.choose_token(each, on_loopback=True) == each for each in made)
    monkeypatch.setenv("FIELDMARK_TOKEN", "")
    assert server.choose_token(None, on_loopback=False)
    monkeypatch.setenv("FIELDMARK_TOKEN", TOKEN)
    assert server.choose_token(None, on_loopback=True) == TOKEN
    for weak in ("", "short", f"{TOKEN}; x"):
        with pytest.raises(FieldmarkError, match="--token must be 16 to 256"):
            server.choose_token(weak, on_loopback=False)


def test_only_listed_photos_are_served_and_only_under_a_local_name(labelling, photos):
    good, file = photo_path(labelling), photos / "test/red/0.png"
    with labelling_server(labelling) as url:
        assert ask(url, good).getheader("cross-origin-resource-policy") == "same-origin"
        assert ask(url, good, host="elsewhere.invalid").status == 403
        assert ask(url, "/api/page", {}, origin="http://elsewhere.invalid").status == 403
        assert ask(url, f"/photos/{labelling.id}/999999/0/small").status == 404
        for path in (file, f"/photos{file}", f"/static{'/..' * 20}{file}", "/labels.csv"):
            assert ask(url, str(path)).status == 404


def test_scripts_run_whatever_the_system_calls_them_and_are_never_stale(labelling):
    mimetypes.add_type("text/plain", ".js")
    with labelling_server(labelling) as url:
        script = ask(url, "/static/main.js")
        assert script.getheader("content-type").startswith("text/javascript")
        assert script.getheader("cache-control") == "no-cache"
        assert "max-age" in ask(url, photo_path(labelling)).getheader("cache-control")


def test_another_site_can_link_to_the_page_but_not_embed_or_post(labelling, browser):
    loads = """url => new Promise(done => Object.assign(
        new Image(), {onload: () => done(true), onerror: () => done(false), src: url}))"""
    posts = """url => fetch(url, {method: "POST", mode: "no-cors", credentials: "include",
        body: '{"name": "planted"}'}).catch(() => {})"""
    with labelling_server(labelling, TOKEN) as url, listen("127.0.0.1", 0) as other:
        photo, page = url + photo_path(labelling), browser.new_page()
        with running(HTMLResponse(f"<a href='{url}/?token={TOKEN}'>link</a>"), other):
            page.goto(address(other).replace("127.0.0.1", "localhost"))
            page.click("a")
            page.wait_for_url(f"{url}/")
            assert page.evaluate(loads, photo)
            page.goto(address(other))  # another port of the same host, so it shares the cookie
            assert not page.evaluate(loads, photo)
            page.evaluate(posts, f"{url}/api/add-class")
    assert labelling.classes == []


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_the_command_opens_the_page_and_stops_cleanly(
    stop, photos, backbone, tmp_path, monkeypatch
):
    def person(link):
        url, token = re.fullmatch(r"(http://127.0.0.1:\d+)/\?token=(.+)", link).groups()
        assert ask(url, "/api/status").status == 401
        assert ask(url, "/api/status", authorization=f"Bearer {token}").status == 200
        signal.raise_signal(stop)

    monkeypatch.setattr(server, "_has_desktop", lambda: True)
    monkeypatch.setattr(server, "is_loopback", lambda _: False)
    monkeypatch.setattr(webbrowser, "open", person)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a CI job may ignore it
    line = ["label", str(photos), f"--out={tmp_path}", "--port=0", *flags(backbone)]
    result = CliRunner().invoke(app, line, catch_exceptions=False)
    signal.signal(signal.SIGINT, before)
    assert result.exit_code == 0
    assert "/?token=" in result.stderr
    assert "not encrypted" in result.stderr
    assert result.stdout.startswith("Labelled: 0 of 30")


def test_no_browser_is_opened_without_a_person_at_a_desktop(monkeypatch):
    monkeypatch.setattr(sys, "platform", "linux")
    for is_terminal, variables, expected in [
        (True, ["DISPLAY"], True),
        (False, ["DISPLAY"], False),
        (True, [], False),
        (True, ["DISPLAY", "SSH_CONNECTION"], False),
    ]:
        monkeypatch.setattr(server.os, "environ", dict.fromkeys(variables, "set"))
        monkeypatch.setattr(sys.stderr, "isatty", lambda answer=is_terminal: answer)
        assert server._has_desktop() == expected
    monkeypatch.undo()


def test_what_cannot_start_is_refused_before_anything_is_written(photos, tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        with pytest.raises(FieldmarkError, match="Choose another --port"):
            fieldmark.label(photos, tmp_path / "labels", port=taken.getsockname()[1])
        monkeypatch.setattr(
            "fieldmark.errors.find_spec",
            lambda name: None if name == "fastapi" else find_spec(name),
        )
        with pytest.raises(FieldmarkError, match=r'label needs fastapi.*pip install "\.\[serve\]"'):
            fieldmark.label(photos, tmp_path / "labels")
    assert list(tmp_path.iterdir()) == []


def test_every_acknowledged_label_survives_a_kill(photos, backbone, tmp_path):
    trial = KillTrial(photos, tmp_path, flags(backbone))
    figures = trial.run(kills=2, longest=0.8)
    assert (figures["lost"], figures["wrong_rows"], figures["exit_status"]) == (0, 0, 0)
    assert figures["acknowledged"] > len(NAMES)  # at the least, the request that was cut off
    assert figures["table_reads"]
    assert f"fieldmark train {tmp_path / 'labels.csv'}" in trial.output
