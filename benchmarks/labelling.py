"""Plays the user of `fieldmark.Labelling` from the true labels. Nothing is timed; it resumes.

    python -m benchmarks.labelling DATA... [--parts choosing rare actions audit]

choosing  How many chosen labels reach the test accuracy of so many random ones. The pool is nine
          tenths of the training photos, and the judge is LDA on the labelled ones.
rare      How many labels it takes to meet every class of a lopsided draw, whose sizes fall
          geometrically from 100 photos (or all that the smallest class has) to one.
actions   The corrections, pages and audit answers that label all photos to at most 2% wrong.
audit     How often a sitting ever shows a bound that is untrue. Its user watches the bound, stops
          when it meets the goal, and otherwise labels more and audits again.

Every sitting starts without labels or class names.
"""

import argparse
import random
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean, stdev
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch.nn.functional import linear

import fieldmark
from benchmarks import results
from fieldmark.data.layouts import read_dataset
from fieldmark.heads.base import FoldFeatures, LabelledFeatures
from fieldmark.heads.lda import LDA
from fieldmark.inference.embedding import open_encoder

PAGE = 24
LABELS_A_CLASS = (5, 8, 12, 20)
RANDOM_ORDERS = 4  # for each seed
MAX_ERROR = 0.02

Truth = Mapping[str, str]  # each photo's class, by path


@contextmanager
def sitting(truth: Truth, seed: int, backbone: str) -> Iterator[fieldmark.Labelling]:
    with (
        TemporaryDirectory() as out,
        fieldmark.Labelling(
            list(truth), out, backbone=backbone, seed=seed, quiet=True
        ) as labelling,
    ):
        labelling.wait()
        yield labelling


def answer(labelling: fieldmark.Labelling, truth: Truth, asked: Sequence[Any]) -> list[str]:
    labelling.assign({each.id: truth[each.path] for each in asked}, wait=False)
    return [each.path for each in asked]


def chosen_order(truth: Truth, seed: int, backbone: str) -> Iterator[str]:
    """The photos in the order in which `suggest` asks about them."""
    with sitting(truth, seed, backbone) as labelling:
        while asked := labelling.suggest(PAGE):
            yield from answer(labelling, truth, asked)


def labels_to_reach(counts: Sequence[int], curve: Sequence[float], accuracy: float) -> float:
    """Where the curve first reaches `accuracy`, by interpolation; its end if it never does."""
    return float(np.interp(accuracy, np.maximum.accumulate(curve), counts))


def choosing(train: Truth, test: Truth, seeds: int, backbone: str) -> dict[str, Any]:
    truth, names = {**train, **test}, sorted(set(train.values()))
    encoder, _ = open_encoder(backbone, None, None, "auto")
    features = dict(zip(truth, encoder.encode([*map(Path, truth)]), strict=True))

    def labelled(paths: Sequence[str]) -> LabelledFeatures:
        labels = torch.tensor([names.index(truth[path]) for path in paths])
        return LabelledFeatures(torch.stack([features[path] for path in paths]), labels)

    held_out, size = labelled(list(test)), int(0.9 * len(train))

    def accuracy(paths: Sequence[str]) -> float:
        rows, labels = labelled(paths)
        met, labels = labels.unique(return_inverse=True)
        guesses = torch.zeros(len(test), dtype=torch.long)
        if len(met) > 1:
            head = LDA().fit(FoldFeatures(train=LabelledFeatures(rows, labels), classes=len(met)))
            guesses = linear(held_out.features, *head).argmax(1)
        return (met[guesses] == held_out.labels).double().mean().item()

    steps = [each for each in LABELS_A_CLASS if each * len(names) <= 0.7 * size]
    grid = sorted({2, 3, 4, 6, 7, 10, 14, 17, 24, 30, *steps})
    counts = [each * len(names) for each in grid if each <= min(1.5 * steps[-1], size / len(names))]
    chosen, drawn = [], []
    for seed in range(seeds):
        generator = random.Random(seed)
        pool = generator.sample(sorted(train), size)
        asked = chosen_order({path: train[path] for path in pool}, seed, backbone)
        order = [path for _, path in zip(range(counts[-1]), asked, strict=False)]
        chosen.append([accuracy(order[:count]) for count in counts])
        orders = [generator.sample(pool, size) for _ in range(RANDOM_ORDERS)]
        drawn.append([fmean(accuracy(o[: k * len(names)]) for o in orders) for k in steps])
    curve, points = np.mean(chosen, 0), {}
    for step, by_seed in zip(steps, zip(*drawn, strict=True), strict=True):
        count = step * len(names)
        ours = [each[counts.index(count)] for each in chosen]
        points[step] = {
            "random": fmean(by_seed),
            "chosen": fmean(ours),
            "gain_error": stdev(np.subtract(ours, by_seed).tolist()) / seeds**0.5,
            "share_of_labels": labels_to_reach(counts, curve, fmean(by_seed)) / count,
        }
    return {"pool": size, "classes": len(names), "labels_a_class": points}


def lopsided(truth: Truth, generator: random.Random) -> Truth:
    sizes = Counter(truth.values())
    names, largest = generator.sample(sorted(sizes), len(sizes)), min(100, *sizes.values())
    kept = {}
    for rank, name in enumerate(names):
        count = round(largest ** (1 - rank / (len(names) - 1)))
        photos = sorted(path for path in truth if truth[path] == name)
        kept |= dict.fromkeys(generator.sample(photos, count), name)
    return kept


def labels_to_meet(order: Iterator[str], truth: Truth) -> list[int]:
    """The number of labels at which each further class is first met."""
    unmet, counts = set(truth.values()), []
    for count, path in enumerate(order, start=1):
        if truth[path] in unmet:
            unmet.remove(truth[path])
            counts.append(count)
        if not unmet:
            break
    return counts


def rare(train: Truth, test: Truth, seeds: int, backbone: str) -> dict[str, Any]:
    found: dict[str, list[list[int]]] = {"chosen": [], "random": []}
    for seed in range(seeds):
        generator = random.Random(seed)
        truth = lopsided({**train, **test}, generator)
        found["chosen"].append(labels_to_meet(chosen_order(truth, seed, backbone), truth))
        orders = (generator.sample(sorted(truth), len(truth)) for _ in range(200))
        found["random"] += [labels_to_meet(iter(order), truth) for order in orders]
    sizes = Counter(truth.values())
    figures = {"photos": len(truth), "classes": len(sizes), "largest": max(sizes.values())}
    for how, runs in found.items():
        figures[f"{how}_all"] = fmean(run[-1] for run in runs)
        figures[f"{how}_most"] = fmean(run[round(0.9 * len(sizes)) - 1] for run in runs)
    return figures


def open_guesses(labelling: fieldmark.Labelling) -> dict[int, str]:
    """The frozen guesses that the open audit's bound is about, by id. No public call shows them."""
    audits, names = labelling._session.audits, labelling._store.classes
    tally = audits._tally(audits._audits[-1])
    covered = tally.audit.photos[tally.is_accepted], tally.guesses[tally.is_accepted]
    return {int(item): names[guess] for item, guess in zip(*covered, strict=True)}


def label_all(truth: Truth, seed: int, backbone: str, audits: bool) -> Counter[str]:
    """Confirm pages. With `audits`, audit once that would cover half of the unlabelled photos."""
    done: Counter[str] = Counter()
    with sitting(truth, seed, backbone) as labelling:
        guesses: dict[int, str] = {}
        audit_from = 0
        while page := labelling.page(PAGE, exclude=guesses):
            right = Counter(truth[each.path] for each in page)
            name = page[0].label or right.most_common(1)[0][0]
            # Naming a group that has no suggestion counts as a correction too.
            done["corrections"] += len(page) - right[name] + (page[0].label is None)
            done["pages"] += 1
            answer(labelling, truth, page)
            is_due = audits and not guesses and done["pages"] >= audit_from
            rest = len(truth) - labelling.status().labelled
            if is_due and 2 * labelling.plan_audit(MAX_ERROR).accepted > rest:
                while asked := labelling.audit(8, max_error=MAX_ERROR):
                    done["audit_answers"] += len(answer(labelling, truth, asked))
                    if (result := labelling.status().audit).passed or result.hopeless:
                        break
                guesses = open_guesses(labelling) if result.passed else {}
                audit_from = done["pages"] + 10
        done["accepted"] = len(guesses)
        done["wrong"] = sum(truth[labelling.item(n).path] != name for n, name in guesses.items())
    return done


def actions(train: Truth, test: Truth, seeds: int, backbone: str) -> dict[str, Any]:
    truth, keys = {**train, **test}, ("corrections", "pages", "audit_answers", "accepted", "wrong")
    figures: dict[str, Any] = {"photos": len(truth)}
    for user, audits in (("confirms", False), ("audits", True)):
        runs = [label_all(truth, seed, backbone, audits) for seed in range(seeds)]
        figures[user] = {key: [run[key] for run in runs] for key in keys}
    return figures


def audited_sitting(truth: Truth, seed: int, backbone: str) -> Counter[str]:
    """The audits cover all the rest, and their goal lies near the true error: the hardest case."""
    generator, done = random.Random(seed), Counter[str]()
    with sitting(truth, seed, backbone) as labelling:
        rest = {each.id: truth[each.path] for each in map(labelling.item, truth)}
        for _ in range(3):
            for _ in range(2):
                answer(labelling, truth, labelling.suggest(len(truth) // 15))
            goal = None
            for _ in range(len(truth) // 100):
                answer(labelling, truth, labelling.audit(10))
                guesses, result = open_guesses(labelling), labelling.status().audit
                error = fmean(rest[item] != name for item, name in guesses.items())
                goal = goal or error * generator.uniform(0.8, 2)
                done["looks"] += 1
                done["untrue"] |= error > result.error
                if result.error <= goal:
                    return done + Counter(met_goal=1)
    return done


def audit(train: Truth, test: Truth, seeds: int, backbone: str) -> dict[str, Any]:
    """Eight sittings for each seed, on 900 photos each."""
    photos, done = sorted({**train, **test}.items()), Counter[str]()
    for seed in range(8 * seeds):
        truth = dict(random.Random(seed).sample(photos, min(900, len(photos))))
        done += audited_sitting(truth, seed, backbone)
    return {"sittings": 8 * seeds, **{key: done[key] for key in ("looks", "met_goal", "untrue")}}


PARTS = {part.__name__: part for part in (choosing, rare, actions, audit)}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--backbone", default="dinov2-small")
    arguments = parser.parse_args(argv)
    for data in arguments.data:
        dataset = read_dataset(data.absolute())
        train, test = (
            {str(dataset.root / s.path): s.label for s in dataset.samples if s.split == split}
            for split in ("train", "test")
        )
        for part in arguments.parts:
            name = f"labelling-{part}-{data.name.lower()}-{Path(arguments.backbone).name}"
            if not (results.FOLDER / f"{name}.json").exists():
                figures = PARTS[part](train, test, arguments.seeds, arguments.backbone)
                method = {"backbone": arguments.backbone, "seeds": arguments.seeds}
                results.save(name, method | figures)


if __name__ == "__main__":
    main()
