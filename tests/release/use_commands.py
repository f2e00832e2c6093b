"""Use every command in one fresh process, and write what came of it to seen.json.

It runs in a folder that holds the contents of inputs.zip.
"""

import csv
import http.client
import inspect
import io
import json
import socket
import sys
import threading
import time
from contextlib import closing, redirect_stdout
from importlib.metadata import entry_points
from pathlib import Path

import fieldmark

(SCRIPT,) = entry_points(group="console_scripts", name="fieldmark")
WEIGHTS = "--backbone tiny-vit.safetensors --size 32 --device cpu --set architecture=test_vit"
TINY = f"{WEIGHTS} --set precision=fp32 --set batch_size=8 --set blocks=1"
PHOTO = "photos/test/a/0.png"

seen = {"status": {}, "json": {}, "csv": {}, "files": {}}


def call(line, *more):
    """The exit status and the standard output."""
    sys.argv, status = ["fieldmark", *line.split(), *more], 0
    with redirect_stdout(io.StringIO()) as out:
        try:
            status = SCRIPT.load()() or 0
        except SystemExit as stop:
            status = stop.code or 0
    return status, out.getvalue()


def use(name, line, *more):
    seen["status"][name], out = call(line, *more)
    if "--json" in line:
        seen["json"][name] = [json.loads(each) for each in out.splitlines()]


def read(*names):
    for name in names:
        path = Path(name)
        seen["files"][name] = path.is_file()
        if path.is_file() and path.suffix == ".json":
            seen["json"][name] = json.loads(path.read_bytes())
        if path.is_file() and path.suffix == ".csv":
            with path.open(encoding="utf-8-sig", newline="") as file:
                seen["csv"][name] = next(csv.reader(file))


def use_training():
    use("train", f"train photos --out run --method protoreg --epochs 2 {TINY} --json")
    steps = "steps=probe cached_views=1,ce cached_views=1 epochs=1"
    use("train auto", f"train photos --out auto {TINY} --shots 4 --json --set", steps)
    for run in ("run", "auto"):
        read(*(f"{run}/{name}.json" for name in ("metrics", "history", "split")))
        read(*(f"{run}/{name}" for name in ("config.toml", "report.html", "model.safetensors")))
    read("auto/plan.json", "run/outputs.safetensors")
    skipping = f"train flawed --out skipping --method probe {TINY} --set report=false"
    use("train on an unreadable photo", skipping)
    use("train past an unreadable photo", f"{skipping} --skip-unreadable")
    read("skipping/split.json")
    use("train into another run", f"train photos --out run --method ce {TINY}")
    use("train with an unknown setting", f"train photos --out no {TINY} --set no_such_key=1")
    use("train with an unknown flag", "train photos --out no --no-such-flag")
    use("train on no data", f"train absent --out no {TINY}")
    demo = "--backbone tiny-vit.safetensors --set architecture=test_vit --set size=32"
    use("demo", f"demo --out demo --method probe {demo} --device cpu --set report=false")
    read("demo/run/model.safetensors")


def use_model():
    use("predict", f"predict run {PHOTO} new --top 2 --csv predictions.csv --json")
    use("predict an unreadable photo", f"predict run/model.safetensors flawed/a {PHOTO} --json")
    use("predict without a model", f"predict absent {PHOTO}")
    use("evaluate", "evaluate run photos --json")
    use("explain", f"explain run {PHOTO} --json")
    for found in seen["json"]["explain"]:  # which classes come first can turn on rounding
        found["nearest"] = {"CLASS": found["nearest"][found["label"]]}
    use("report", "report run auto --saved-only")
    use("add", "add run new --out added")
    use("export", "export run --onnx model.onnx --timm backbone")
    use("check", f"check flawed {WEIGHTS.replace('--set ', '--')} --page check.html --json")
    use("check no data", "check absent")
    use("methods", "methods protoreg --json")
    use("methods of no such name", "methods no-such-method")
    read("predictions.csv", "explanation.html", "run/comparison.html", "added/model.safetensors")
    read("model.onnx", "backbone/config.json", "backbone/model.safetensors", "check.html")
    seen["json"].pop("backbone/config.json", None)  # its keys are timm's

    import onnxruntime
    from safetensors import safe_open

    session = onnxruntime.InferenceSession("model.onnx", providers=["CPUExecutionProvider"])
    seen["onnx"] = {
        "inputs": [[each.name, each.type, each.shape[1:]] for each in session.get_inputs()],
        "outputs": [[each.name, each.type, each.shape[1:]] for each in session.get_outputs()],
    }
    metadata = session.get_modelmeta().custom_metadata_map
    seen["json"]["onnx metadata"] = json.loads(metadata["fieldmark"])
    with safe_open("run/model.safetensors", "pt") as file:
        seen["json"]["model metadata"] = json.loads(file.metadata()["fieldmark"])
    with safe_open("run/outputs.safetensors", "pt") as file:
        seen["json"]["run/outputs.safetensors"] = dict.fromkeys(file.keys())


def use_studies():
    quick = f"{TINY} --set cached_views=1 --json"
    compare = f"compare photos --out study --methods probe,ce --seeds 2 --test other {quick}"
    tune = f"tune photos --out search --method protoreg --trials 2 {quick}"
    reproduce = f"reproduce protoreg-table-1 --data-root sets --out papers {quick}"
    reproduce += " --only cub --only ce --only 100% --scale 0.00001"
    for line in (f"{compare} --shots 5 --epochs 1", f"{tune} --epochs 1", reproduce):
        use(line.split()[0], line)
        use(f"{line.split()[0]} --dry-run", f"{line} --dry-run")
    use("reproduce --list", "reproduce --list --json")
    use("reproduce no such table", "reproduce no-such-table --data-root sets --out papers")
    read(*(f"study/{name}" for name in ("results.json", "cells.csv", "report.html")))
    read(*(f"study/{name}" for name in ("table.csv", "table.md", "table.tex")))
    read("study/plot.pdf", "study/plot.svg", "search/config.toml", "search/report.html")
    read("search/results.json", "search/trials.csv")
    read(*(f"papers/protoreg-table-1.{suffix}" for suffix in ("json", "csv", "md", "tex")))


def use_server():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    line = f"serve run --host 127.0.0.1 --port {port} --max-upload-mb 0.05"
    server = threading.Thread(target=call, args=(line,), daemon=True)  # ends with the process
    server.start()

    def ask(name, method, path, body=None, **headers):
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=300)) as connection:
            connection.request(method, path, body, headers)
            response = connection.getresponse()
            seen["status"][f"serve {name}"], content = response.status, response.read()
        if path != "/":
            seen["json"][f"serve {name}"] = json.loads(content)

    while server.is_alive() and "serve page" not in seen["status"]:
        try:
            ask("page", "GET", "/")
        except ConnectionRefusedError:
            time.sleep(0.1)
    photo = Path(PHOTO).read_bytes()
    ask("photo", "POST", "/predict", photo)
    ask("options", "POST", "/predict?top=2&evidence=true", photo)
    ask("bad query", "POST", "/predict?top=0", photo)
    ask("damaged photo", "POST", "/predict", b"no photo")
    ask("another origin", "POST", "/predict", photo, Origin="http://other.invalid")
    ask("another host name", "POST", "/predict", photo, Host="other.invalid")
    ask("another route", "GET", "/no-such-route")
    ask("another method", "GET", "/predict")
    ask("large photo", "POST", "/predict", bytes(51_000))
    ask("json body", "POST", "/predict", b"{}", **{"Content-Type": "application/json"})


def kinds_of_names():
    """A submodule that is imported replaces the package's attribute of the same name."""
    found = {name: getattr(fieldmark, name) for name in fieldmark.__all__}
    return {name: callable(each) and not inspect.ismodule(each) for name, each in found.items()}


if __name__ == "__main__":
    use_training()
    use_model()
    use_studies()
    use_server()
    seen["callable"] = kinds_of_names()
    Path("seen.json").write_text(json.dumps(seen), encoding="utf-8")
