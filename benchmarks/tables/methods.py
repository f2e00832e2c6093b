"""Tables of every method in a few-shot run."""

from benchmarks.tables.records import difference, load, markdown, percent, table


@table
def methods() -> str:
    accuracy, cost = load("few-shot-methods"), load("step-cost")
    rows = []
    for name, scores in sorted(accuracy["methods"].items(), key=lambda m: -m[1]["test"]["top1"]):
        test = scores["test"]
        rows.append(
            {
                "Method": f"`{name}`",
                "Test top-1": percent(test["top1"]),
                "Over `ce`": "" if name == "ce" else difference(test["gain"], test["margin"]),
                "Spare top-1": percent(scores["spare"]["top1"]),
                "Step time": f"{cost['methods'][name]['step']:.2f}",
                "Memory": f"{cost['methods'][name]['memory']:.2f}",
            }
        )
    return markdown(rows, accuracy, cost)


@table
def method_variants() -> str:
    record = load("few-shot-follow-up")
    rows = []
    for name, scores in record["spare"].items():
        method, *options, _seed = name.split(",")
        rows.append(
            {
                "Method": f"`{method}`",
                "Options": f"`{' '.join(options)}`",
                "Spare top-1": percent(scores["top1"]),
                "Over `ce`": difference(scores["gain"], scores["margin"]),
            }
        )
    return markdown(rows, record)
