import math
import pickle
import re
import tomllib
from dataclasses import asdict, dataclass
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fieldmark import FieldmarkError, Method, option
from fieldmark.config import recipes, run_config
from fieldmark.config.overrides import SETTINGS, merge_overrides
from fieldmark.config.recipes import NAMED
from fieldmark.models.cards import CARDS
from fieldmark.runs.config_file import config_text


def resolve(config=None, **flags):
    return run_config.resolve(merge_overrides(config, {"data": "photos", **flags}))


def test_flags_beat_the_config_which_beats_the_recipe(tmp_path):
    config = tmp_path / "mine.toml"
    config.write_text("epochs = 3\nlr = 0.5\n[options]\naggr_weight = 2\nsep_weight = 3")
    resolved = resolve(config, method="protoreg-lp", lr="0.25", sep_weight="4")
    assert (resolved.model.blocks, resolved.optim.epochs, resolved.optim.lr) == (2, 3, 0.25)
    assert (resolved.options.aggr_weight, resolved.options.sep_weight) == (2, 4)


def test_a_config_as_people_type_it_reads_as_a_clean_one(tmp_path):
    clean, typed = tmp_path / "clean.toml", tmp_path / "typed.toml"
    clean.write_text('method = "lp-ft"\nbatch_size = 8\nflip = false\noptimizer = "sgd"')
    text = '\ufeffMethod = "LP_FT"\r\n\r\nBatch-Size = "8"\r\nflip = "No"\r\noptimizer ="SGD"'
    typed.write_bytes(text.encode())
    assert resolve(typed) == resolve(clean)


def test_another_method_leaves_the_configs_options_behind(tmp_path):
    config = tmp_path / "config.toml"
    config.write_text('method = "protoreg"\nepochs = 3\n[options]\naggr_weight = 2')
    assert resolve(config, method="ce").optim.epochs == 3
    assert resolve(config, method="ProtoReg").options.aggr_weight == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"method": "protoregg"}, "Did you mean 'protoreg'"),
        ({"agr_weight": 1}, "Did you mean 'aggr_weight'"),
        ({"method": "ce", "aggr_weight": 1}, "Unknown option 'aggr_weight' for ce"),
        ({"recipe": "protoreg"}, "Recipes: protoreg-paper"),
        ({"epochs": 0}, "epochs must be at least 1"),
        ({"epochs": 2.5}, "epochs must be a whole number, not 2.5"),
        ({"epochs": True}, "epochs must be a whole number"),
        ({"lr": "nan"}, "lr must be a number"),
        ({"lr": "0,1"}, "lr must be a number"),
        ({"rate": 15}, "rate must be above 0 and at most 1"),
        ({"adapter": "lorra"}, "adapter must be 'all' or 'top-blocks'"),
        ({"probe_solver": "svm"}, "probe_solver must be 'exact' or 'epochs' or 'lda'"),
        ({"method": "probe", "probe_solver": "lda", "probe_l2": 1}, "probe_l2 is for"),
        ({"refine": "bank"}, "refine must be 'learn' or 'none'"),
    ],
)
def test_a_wrong_value_is_named(flags, message):
    with pytest.raises(FieldmarkError, match=message):
        resolve(**{"method": "protoreg-lp"} | flags)


def test_a_methods_option_without_its_method_says_so():
    with pytest.raises(FieldmarkError, match="needs its --method"):
        resolve(aggr_weight=3)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"epochs: 3", "not valid TOML.*line 1"),
        ("epochs = 3".encode("utf-16"), "Save it as UTF-8"),
        (b"format = 2", "Upgrade fieldmark"),
        (b"epochs = 3\nEpochs = 4", "given twice"),
        (b"[options]\nepochs = 3", "put it above"),
        (b"#" * 1_000_001, "too large"),
    ],
    ids=range(6),
)
def test_a_wrong_config_is_named(content, message, tmp_path):
    (tmp_path / "config.toml").write_bytes(content)
    with pytest.raises(FieldmarkError, match=message):
        resolve(tmp_path / "config.toml")


@given(st.text() | st.integers(0, 2**60) | st.floats(allow_nan=False) | st.booleans())
def test_any_value_survives_the_config_file(value):
    read = tomllib.loads(config_text({"one": value}, {"many": (value, math.inf)}))
    assert read == {"format": 1, "one": value, "options": {"many": [value, math.inf]}}


def test_the_papers_recipe_replaces_that_of_the_weights():
    assert resolve(recipe="protoreg-paper", backbone="dinov2-small").model.blocks == "all"
    resolved = resolve(recipe="protoreg-paper")
    paper = {"method": "protoreg", "backbone": "resnet50.tv_in1k", "optimizer": "sgd", "lr": 1e-3}
    paper |= {"head_lr": 1e-2, "weight_decay": 1e-4, "batch_size": 64, "epochs": 100, "warmup": 0}
    paper |= {"schedule": "cosine", "momentum": 0.9, "blocks": "all", "eval_crop": 0.875}
    assert paper.items() <= resolved.settings().items()


@pytest.mark.parametrize("name", NAMED)
def test_every_recipe_fits_the_methods_that_it_names(name):
    for method, values in NAMED[name].methods.items():
        resolved = resolve(recipe=name, method=method)
        assert values.items() <= (resolved.settings() | asdict(resolved.options)).items()


def test_the_docs_list_every_setting():
    page = (Path(__file__).parents[2] / "docs" / "training.md").read_text()
    assert SETTINGS.keys() <= set(re.findall(r"`(\w+)`", page))


def test_what_follows_from_a_changed_choice_is_not_kept(tiny, tmp_path):
    config = tmp_path / "config.toml"
    stored = {"method": "probe", "blocks": 0, "size": 32, "decode_side": 40, "recipe": None}
    config.write_text(
        config_text(stored | {key: tiny["cnn"][key] for key in ("backbone", "architecture")}, {})
    )
    assert resolve(config, method="ce").model.blocks == "all"
    assert resolve(config, size=96).transform.decode_side == 144
    assert resolve(config, size="32").transform.decode_side == 40
    assert resolve(config, backbone="resnet50").model.architecture is None
    with pytest.raises(FieldmarkError, match="Leave out --config or --recipe"):
        resolve(config, recipe="protoreg-paper")
    config.write_text('method = "ce"\nblocks = 2')
    assert resolve(config, method="scratch").model.blocks == "all"
    assert resolve(config, method="bss").model.blocks == 2


def test_resolving_downloads_nothing_and_survives_pickling(monkeypatch):
    monkeypatch.setattr("fieldmark.models.hub.fetch", lambda *_: pytest.fail("fetched weights"))
    config = resolve(method="bss", backbone="facebook/dinov2-large", size=100, k=2)
    assert (config.model.backbone, config.model.size) == ("dinov2-large", 98)
    assert pickle.loads(pickle.dumps(config)) == config
    assert config.updated(k=3).options.k == 3


def test_the_fingerprint_follows_what_decides_the_result_and_not_its_spelling(monkeypatch):
    def fingerprint(photos="digest", **flags):
        return resolve(**{"method": "bss", "recipe": "protoreg-paper"} | flags).fingerprint(photos)

    plain = fingerprint()
    same = [{"method": "BSS"}, {"lr": "1e-3"}, {"bss.k": 1}, {"data": "moved", "device": "cpu"}]
    assert {fingerprint(**each) for each in same} == {plain}
    other = [{}, {"photos": "other"}, {"lr": 0.1}, {"k": 2}, {"seed": 1}, {"precision": "fp32"}]
    assert len({fingerprint(**each) for each in other}) == len(other)
    monkeypatch.setitem(recipes.NAMED["protoreg-paper"].settings, "lr", 0.5)
    assert fingerprint() != plain


def test_a_setting_that_was_added_later_breaks_no_method_and_no_identity():
    @dataclass(frozen=True)
    class OwnOptions:
        adapter: int = option(1, "written before there was a setting of this name")

    own = type("Own", (Method,), {"Options": OwnOptions})
    config = resolve(method=own, adapter=5)
    assert (config.options.adapter, config.model.adapter) == (5, None)
    assert "adapter" not in resolve(method="ce").identity("")
    assert resolve(method="ce", adapter="all").identity("").items() >= {
        ("adapter", "all"),
        ("blocks", "all"),
    }


def test_a_misspelt_key_in_a_cards_recipe_is_refused(monkeypatch):
    monkeypatch.setitem(CARDS["dinov2"].recipe, "learning_rate", 0.5)
    with pytest.raises(FieldmarkError, match="'learning_rate', no run setting"):
        resolve(size=322)
