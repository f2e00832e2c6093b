"""The options that follow the run leave stored configs and the papers' recipes as they were."""

import json
from pathlib import Path

import pytest

import fieldmark
from fieldmark.config.overrides import merge_overrides
from fieldmark.config.recipes import FIXED_OPTIONS, NAMED
from fieldmark.config.run_config import resolve
from fieldmark.experiments.folder import MARKER
from fieldmark.experiments.grid import grid
from fieldmark.experiments.study import Study
from fieldmark.runs.config_file import inherited_settings

SURFACE = json.loads((Path(__file__).parents[1] / "release/surface.json").read_text())
IN_FIRST_RECIPES = {"keys": 40, "queue_init": "random", "contrast_ramp": 0, "weight": 2.3}
# From the supplement and the authors' code.
PUBLISHED = IN_FIRST_RECIPES | {
    "temperature": 0.07,
    "key_momentum": 0.999,
    "damped": False,
    "patch_batches": "separate",
    "enqueue_first": True,
}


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
    options = vars(resolve({"data": "photos", "method": method, "recipe": recipe}).options)
    assert options == options | {key: PUBLISHED[key] for key in options.keys() & PUBLISHED.keys()}
    former = {key: IN_FIRST_RECIPES.get(key, v) for key, v in SURFACE["options"][method].items()}
    assert options_in_identity(method=method, recipe=recipe, method_defaults="0.1.0") == former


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
        fieldmark.train(photos, tmp_path, **settings, method_defaults="0.1.0")
    assert fieldmark.train(photos, tmp_path, **settings).config["options"]["keys"] == 40
    again = fieldmark.train(photos, tmp_path, overwrite=True, **settings)
    assert again.config["options"]["queue_init"] == "probe"


@pytest.mark.parametrize(("line", "is_former"), [("", True), ("method_defaults='current'", False)])
def test_a_config_of_the_first_release_keeps_the_former_defaults(line, is_former, tmp_path):
    path = tmp_path / "config.toml"
    path.write_text(f"format = 1\ndata = 'photos'\nbackbone = 'resnet18'\n{line}")
    assert inherited_settings(path)["method_defaults"] == ("0.1.0" if is_former else "current")
    auto = resolve(merge_overrides(path, {}))
    assert auto.for_stage("concept-tuning", {}).options.keys == (40 if is_former else None)
    published = auto.updated(recipe="concept-tuning-paper", method="concept-tuning")
    assert published.options.damped == is_former


def test_a_step_of_auto_takes_its_own_options_and_the_recipes():
    config = resolve({"data": "photos", "backbone": "resnet18", "method_defaults": "0.1.0"})
    options = config.for_stage("concept-tuning", {"contrast_ramp": "none"}).options
    assert (options.keys, options.contrast_ramp) == (40, None)
    published = config.updated(recipe="concept-tuning-paper", method="auto")
    assert published.for_stage("concept-tuning", {}).options.queue_init == "random"


def test_a_study_of_the_first_release_keeps_the_former_defaults(photos, tiny, tmp_path):
    (tmp_path / MARKER).write_text('{"format": 1}')
    for folder, weight in ((tmp_path, 2.3), (tmp_path / "new", None)):
        study = Study(grid({"co": {"method": "co-tuning"}}, photos, settings=tiny["cnn"]), folder)
        assert study.cells[0].config.options.weight == weight
