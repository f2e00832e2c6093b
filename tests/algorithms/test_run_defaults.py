"""The options that follow the run leave stored configs and the papers' recipes as they were."""

import json
from pathlib import Path

import pytest

import fieldmark
from fieldmark.config.recipes import FIXED_OPTIONS, NAMED
from fieldmark.config.run_config import resolve
from fieldmark.experiments.folder import MARKER
from fieldmark.experiments.grid import grid
from fieldmark.experiments.study import Study

SURFACE = json.loads((Path(__file__).parents[1] / "release/surface.json").read_text())
PUBLISHED = {"keys": 40, "queue_init": "random", "contrast_ramp": 0, "weight": 2.3}


def options_in_identity(**given):
    identity = resolve({"data": "photos", "backbone": "resnet18", **given}).identity("")
    return {k.removeprefix("options."): v for k, v in identity.items() if k.startswith("options.")}


@pytest.mark.parametrize("method", FIXED_OPTIONS)
def test_the_first_releases_options_give_the_same_identity(method):
    released = SURFACE["options"][method]
    assert options_in_identity(method=method, **released) == released
    assert options_in_identity(method=method, **FIXED_OPTIONS[method]) == released
    assert options_in_identity(method=method, recipe="protoreg-paper") == released
    assert options_in_identity(method=method) != released


@pytest.mark.parametrize("recipe", [name for name in NAMED if name.startswith("concept-tuning")])
@pytest.mark.parametrize("method", FIXED_OPTIONS)
def test_the_papers_recipes_keep_the_published_values(method, recipe):
    expected = {key: PUBLISHED.get(key, value) for key, value in SURFACE["options"][method].items()}
    assert options_in_identity(method=method, recipe=recipe) == expected


@pytest.mark.parametrize("options", [{"predict_from": "backbone"}, {"damped": False}])
def test_concept_tunings_other_heads_are_saved_whole(options, photos, tiny, tmp_path):
    run = fieldmark.train(photos, tmp_path, method="concept-tuning", **tiny["vit"], **options)
    neck = fieldmark.load(run).bundle.net.neck
    assert neck is None if "predict_from" in options else neck.damping == 1
    assert run.metrics["val"]["top1"] == run.history[run.metrics["kept_epoch"] - 1]["val_top1"]


def test_a_run_with_the_former_defaults_resumes_by_its_own_call(photos, tiny, tmp_path, interrupt):
    settings = tiny["cnn"] | {"method": "bi-tuning"}
    interrupt(5)
    with pytest.raises(KeyboardInterrupt):
        fieldmark.train(photos, tmp_path, **settings, **FIXED_OPTIONS["bi-tuning"])
    assert fieldmark.train(photos, tmp_path, **settings).config["options"]["keys"] == 40
    again = fieldmark.train(photos, tmp_path, overwrite=True, **settings)
    assert again.config["options"]["queue_init"] == "probe"


def test_a_step_of_auto_keeps_the_former_defaults_unless_it_names_others():
    config = resolve({"data": "photos", "backbone": "resnet18"})
    options = config.for_stage("concept-tuning", {"contrast_ramp": "none"}).options
    assert (options.keys, options.contrast_ramp) == (40, None)
    published = config.updated(recipe="concept-tuning-paper", method="auto")
    assert published.for_stage("concept-tuning", {}).options.queue_init == "random"


def test_a_study_of_the_first_release_keeps_the_former_defaults(photos, tiny, tmp_path):
    (tmp_path / MARKER).write_text('{"format": 1}')
    for folder, weight in ((tmp_path, 2.3), (tmp_path / "new", None)):
        study = Study(grid({"co": {"method": "co-tuning"}}, photos, settings=tiny["cnn"]), folder)
        assert study.cells[0].config.options.weight == weight
