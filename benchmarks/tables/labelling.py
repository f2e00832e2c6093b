"""Tables of `label`: the labels and actions that it saves, its audit, and its speed."""

from statistics import mean

from benchmarks.tables.records import DATASETS, RESULTS, Record, load, markdown, percent, table


def by_set(part: str) -> dict[str, Record]:
    names = {
        title + suffix: f"labelling-{part}-{name}-{backbone}"
        for name, title in DATASETS.items()
        for backbone, suffix in {"dinov2-small": "", "siglip2-base": ", `siglip2-base`"}.items()
    }
    return {t: load(name) for t, name in names.items() if (RESULTS / f"{name}.json").exists()}


@table
def chosen_labels() -> str:
    records, rows, savings = by_set("choosing"), [], []
    steps = sorted({step for each in records.values() for step in each["labels_a_class"]}, key=int)
    for title, record in records.items():
        points = record["labels_a_class"]
        cells = {
            f"{step} labels a class": f"{percent(p['random'])}, {percent(p['chosen'])}"
            if (p := points.get(step))
            else ""
            for step in steps
        }
        savings.append(1 - mean(point["share_of_labels"] for point in points.values()))
        rows.append({"Random, chosen": title, **cells, "Labels saved": f"{savings[-1]:.0%}"})
    total = {"Random, chosen": "Mean", "Labels saved": f"{mean(savings):.0%}"}
    return markdown([*rows, dict.fromkeys(rows[0], "") | total])


@table
def rare_classes() -> str:
    rows = [
        {
            "Set": title,
            "Photos": record["photos"],
            "Largest class to smallest": f"{record['largest']} to 1",
            **{
                f"{heading}: random, chosen": f"{drawn:.0f}, {chosen:.0f} ({chosen / drawn:.0%})"
                for key, heading in {"most": "Nine classes in ten", "all": "Every class"}.items()
                for drawn, chosen in [(record[f"random_{key}"], record[f"chosen_{key}"])]
            },
        }
        for title, record in by_set("rare").items()
    ]
    return markdown(rows)


@table
def labelling_actions() -> str:
    rows, users = [], {"confirms": "Confirms every page", "audits": "Also audits"}
    for title, record in by_set("actions").items():
        for key, user in users.items():
            runs = record[key]
            kinds = [runs[kind] for kind in ("corrections", "pages", "audit_answers")]
            totals = [sum(each) / record["photos"] for each in zip(*kinds, strict=True)]
            rows.append(
                {
                    "Set": title,
                    "The user": user,
                    "Corrections": f"{mean(runs['corrections']):.0f}",
                    "Pages": f"{mean(runs['pages']):.0f}",
                    "Audit answers": f"{mean(runs['audit_answers']):.0f}",
                    "Actions a photo": f"{mean(totals):.3f}",
                    "At most": f"{max(totals):.3f}",
                    "Never seen": f"{mean(runs['accepted']):,.0f}",
                    "Wrong, at worst": f"{max(runs['wrong']) / record['photos']:.1%}",
                }
            )
    return markdown(rows)


@table
def audit_validity() -> str:
    columns = {"sittings": "Sittings", "looks": "Bounds shown", "met_goal": "Stopped at the goal"}
    columns["untrue"] = "Sittings with an untrue bound"
    rows = [
        {"Set": title, **{heading: f"{record[key]:,}" for key, heading in columns.items()}}
        for title, record in by_set("audit").items()
    ]
    return markdown(rows)


def _milliseconds(times: Record) -> str:
    return f"{times['median']:,.0f}, {times['p95']:,.0f} ms"


@table
def labelling_stored() -> str:
    record = load("labelling-scale")
    rows = [
        {
            "Labels": f"{int(labels):,}",
            "First page": f"{case['first_page_seconds']:.0f} s",
            "All features read": f"{case['all_read_seconds']:.0f} s",
            "Next grid in Chromium": _milliseconds(case["next_grid_in_browser_ms"]),
            "Next grid, not fetched ahead": _milliseconds(case["next_grid_ms"]),
            "Suggestions follow": _milliseconds(case["suggestions_ms"]),
            "Peak memory": f"{case['peak_mb'] / 1000:.1f} GB",
        }
        for labels, case in record["stored"]["labels"].items()
    ]
    return markdown(rows, record)


@table
def labelling_new() -> str:
    record = load("labelling-scale")
    starts = {"nothing": "Nothing (`dinov2-small`)", "classes": "Class names (`siglip2-base`)"}
    rows = [
        {
            "Start from": title,
            "First page": f"{case['first_page_seconds']:.0f} s",
            "100 photos encoded": f"{case['hundred_encoded_seconds']:.0f} s",
            "Next grid, not fetched ahead": _milliseconds(case["next_grid_ms"]),
            "Peak memory": f"{case['peak_mb'] / 1000:.1f} GB",
        }
        for key, title in starts.items()
        for case in [record["new"][key]]
    ]
    return markdown(rows, record)
