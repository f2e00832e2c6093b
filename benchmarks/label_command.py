"""`fieldmark label` as a process of its own, a client for it, and a trial that kills it."""

import csv
import json
import random
import re
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any
from uuid import uuid4

from fieldmark.data.layouts import read_dataset

CONNECTIONS = 6  # as many as a browser opens
NAMES = ("ash", "elm, wych", "Eiche 'Stiel'", None)  # None is "none of these"

Labels = dict[int, str | None]  # by the photo's id


class LabelCommand(AbstractContextManager):
    """Starts the command on a free loopback port, and waits for its address."""

    def __init__(self, photos: Path, out: Path, *options: object) -> None:
        command = [sys.executable, "-m", "fieldmark", "label", photos, "--out", out, *options]
        self.started = time.perf_counter()
        self.process = subprocess.Popen(
            [*map(str, command), "--port=0", "--no-browser"],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.output = ""
        for line in self.process.stdout:
            self.output += line
            if found := re.search(r"http://127\.0\.0\.1:(\d+)", line):
                self.url, self.port = found[0], int(found[1])
                break
        else:
            raise RuntimeError(f"The command ended:\n{self.output}")
        self._reader = threading.Thread(target=self._read_output)
        self._reader.start()

    def __exit__(self, *_: object) -> None:
        with self.process:
            self.process.kill()
            self._reader.join()

    def seconds(self) -> float:
        return time.perf_counter() - self.started

    def request(self, path: str, body: dict[str, Any] | None = None) -> bytes:
        content = None if body is None else json.dumps(body)
        headers = {"Content-Type": "application/json"}
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=120)) as connection:
            connection.request("GET" if body is None else "POST", path, content, headers)
            response = connection.getresponse()
            reply = response.read()
        if response.status != 200:
            raise RuntimeError(f"{path} answered {response.status}: {reply!r}\n{self.output}")
        return reply

    def post(self, route: str, **body: Any) -> dict[str, Any]:
        return json.loads(self.request(f"/api/{route}", body))

    def status(self) -> dict[str, Any]:
        return json.loads(self.request("/api/status"))

    def wait_while(self, *flags: str, pause: float = 0.05) -> None:
        """Wait until none of these flags of the status is set."""
        while any(map(self.status().get, flags)):
            time.sleep(pause)

    def grid(self, folder_id: str, count: int = 24) -> list[dict[str, Any]]:
        """The next page of photos, once there is one and its thumbnails have arrived."""
        while not (photos := self.post("page", count=count)["photos"]):
            time.sleep(0.05)
        with ThreadPoolExecutor(CONNECTIONS) as pool:
            paths = [f"/photos/{folder_id}/{photo['id']}/0/medium" for photo in photos]
            list(pool.map(self.request, paths))
        return photos

    def answer(self, labels: Labels, request: str | None = None) -> dict[str, Any]:
        answers = [{"photo": photo, "label": label} for photo, label in labels.items()]
        return self.post("answers", request=request or uuid4().hex, answers=answers)

    def labels(self) -> Labels:
        return {
            photo["id"]: name
            for name in (*dict(self.status()["classes"]), None)
            for photo in self.post("examples", label=name, count=2000)["photos"]
        }

    def peak_mb(self) -> float:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) / 1024

    def stop(self) -> int:
        """Send SIGTERM, and return the exit status."""
        self.process.terminate()
        self._reader.join()
        return self.process.wait()

    def _read_output(self) -> None:
        self.output += self.process.stdout.read()


class KillTrial:
    """Answers without a pause, kills the command at a random moment, and starts it again.

    After a restart the labels must be exactly the acknowledged ones, with all or none of the
    request that was cut off. That request is then sent again, as the page would.
    """

    def __init__(self, photos: Path, out: Path, options: Sequence[object], seed: int = 0) -> None:
        self.arguments, self.table = (photos, out, *options), out / "labels.csv"
        self.moments, self.answers = random.Random(seed), random.Random(seed + 1)
        self.paths: dict[int, str] = {}  # of the photos seen so far
        self.saved: Labels = {}
        self.cut_off: tuple[Labels, str] | None = None
        self.figures = dict.fromkeys(("kills", "acknowledged", "lost", "table_reads"), 0)
        self.output = ""  # of the last start, which SIGTERM ends

    def run(self, kills: int, longest: float) -> dict[str, int]:
        for _ in range(kills):
            with LabelCommand(*self.arguments) as command, ThreadPoolExecutor(1) as pool:
                self._recover(command)
                client = pool.submit(self._answer_until_killed, command)
                deadline = time.monotonic() + self.moments.uniform(0, longest)
                try:
                    while time.monotonic() < deadline:
                        self._check_table()
                        time.sleep(0.01)
                finally:
                    command.process.kill()
                client.result()
            self.figures["kills"] += 1
            self._check_table()
        with LabelCommand(*self.arguments) as command:
            self._recover(command)
            self.figures["exit_status"], self.output = command.stop(), command.output
        with self.table.open(encoding="utf-8-sig", newline="") as file:
            written = {row["image"]: row["label"] for row in csv.DictReader(file) if row["label"]}
        wanted = {self.paths[photo]: label for photo, label in self.saved.items() if label}
        return self.figures | {"wrong_rows": len(written.items() ^ wanted.items())}

    def _recover(self, command: LabelCommand) -> None:
        possible = [self.saved, self.saved | self.cut_off[0]] if self.cut_off else [self.saved]
        command.wait_while("is_encoding", "is_fitting")
        found = command.labels()
        self.figures["lost"] += min(len(found.items() ^ each.items()) for each in possible)
        if self.cut_off:
            self._send(command, *self.cut_off)
        photos = command.post("page", count=24)["photos"]
        self.paths |= {photo["id"]: photo["path"] for photo in photos}
        # Every class has a photo from the first answer on, so that the table can be trained on.
        if not self.saved:
            self._send(command, dict(zip(self.paths, NAMES, strict=False)), "first")

    def _answer_until_killed(self, command: LabelCommand) -> None:
        photos = list(self.paths)[len(NAMES) :]
        with suppress(OSError, HTTPException):
            while True:
                chosen = self.answers.sample(photos, self.answers.randint(1, len(photos)))
                labels = {photo: self.answers.choice(NAMES) for photo in chosen}
                self._send(command, labels, uuid4().hex)

    def _send(self, command: LabelCommand, labels: Labels, request: str) -> None:
        self.cut_off = labels, request
        command.answer(labels, request)
        self.saved, self.cut_off = self.saved | labels, None
        self.figures["acknowledged"] += len(labels)

    def _check_table(self) -> None:
        """It may lag behind the answers, but `train` must be able to read it."""
        if self.table.exists() and self.table.read_bytes().count(b"\n") > 1:
            labels = {sample.label for sample in read_dataset(self.table).samples}
            if labels != set(filter(None, NAMES)):
                raise RuntimeError(f"{self.table} holds the classes {labels}")
            self.figures["table_reads"] += 1
