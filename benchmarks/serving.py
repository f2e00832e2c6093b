"""`fieldmark serve` under sixteen clients: answers, speed and memory. For an idle Linux machine.

    python -m benchmarks.serving MODEL PHOTOS

In each round every client sends one photo at once, and half of them ask for the evidence map.
"""

import argparse
import json
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.request import urlopen

import fieldmark
from benchmarks.results import save
from fieldmark.data.files import find_photos

CLIENTS = 16


def resident_mb(process: int) -> float:
    status = Path(f"/proc/{process}/status").read_text()
    return int(status.partition("VmRSS:")[2].split()[0]) / 1024


def label(url: str, photo: Path, evidence: bool) -> str:
    with urlopen(f"{url}/predict?evidence={evidence}", photo.read_bytes()) as response:
        return json.load(response)["label"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--rounds", type=int, default=12)
    arguments = parser.parse_args()
    found = list(find_photos([arguments.photos]))
    photos = [found[client * len(found) // CLIENTS] for client in range(CLIENTS)]
    expected = [each.label for each in fieldmark.predict(arguments.model, photos)]

    command = [sys.executable, "-m", "fieldmark", "serve", arguments.model, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(
                match[0] for line in server.stderr if (match := re.search(r"http:\S+", line))
            )
            urlopen(url).close()  # returns once the server has started
            idle_mb, memory, right, started = resident_mb(server.pid), [], 0, time.perf_counter()
            with ThreadPoolExecutor(CLIENTS) as pool:
                for _ in range(arguments.rounds):
                    labels = pool.map(label, [url] * CLIENTS, photos, [False, True] * CLIENTS)
                    right += sum(a == b for a, b in zip(labels, expected, strict=True))
                    memory.append(resident_mb(server.pid))
            seconds = time.perf_counter() - started
        finally:
            server.send_signal(signal.SIGINT)
    requests = CLIENTS * arguments.rounds
    figures = {
        "requests": requests,
        "agreement_with_predict": right / requests,
        "photos_per_second": requests / seconds,
        "idle_mb": idle_mb,
        "mb_after_each_round": memory,
        "exit_status": server.returncode,
    }
    save("serving", figures)


if __name__ == "__main__":
    main()
