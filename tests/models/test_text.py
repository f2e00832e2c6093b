"""The text tower, against transformers' whole SigLIP model."""

import gc
import os
import weakref

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from torch.nn.functional import normalize
from torch.testing import assert_close
from transformers import SiglipConfig, SiglipModel

from fieldmark import progress
from fieldmark.errors import FieldmarkError
from fieldmark.models import text
from fieldmark.models.text import encode_texts, reads_text
from tests.support import seeded

NAME, REPOSITORY = "siglip2-base", "google/siglip2-base-patch16-224"
VOCABULARY = {token: i for i, token in enumerate(["<pad>", "<eos>", "?", "blue", "jay", "eos"])}


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return tmp_path


@pytest.fixture
def reference(empty_cache):
    """A small random model, cached in the place of the real one."""
    folder = empty_cache / f"models--{REPOSITORY.replace('/', '--')}"
    (snapshot := folder / "snapshots" / ("0" * 40)).mkdir(parents=True)
    (folder / "refs").mkdir()
    (folder / "refs/main").write_text(snapshot.name)
    tower = {"hidden_size": 24, "intermediate_size": 48}
    tower |= {"num_hidden_layers": 2, "num_attention_heads": 2}
    tokens = {"vocab_size": len(VOCABULARY), "bos_token_id": None, "eos_token_id": 1}
    config = SiglipConfig(text_config=tower | tokens, vision_config=tower)
    with seeded(0):
        model = SiglipModel(config).eval().requires_grad_(False)
    config.to_json_file(snapshot / "config.json")
    save_file(model.state_dict(), snapshot / "model.safetensors")
    tokenizer = Tokenizer(models.WordLevel(VOCABULARY, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(["<pad>", "<eos>"])
    tokenizer.post_processor = processors.TemplateProcessing(
        single="$A <eos>", special_tokens=[("<eos>", 1)]
    )
    tokenizer.save(str(snapshot / "tokenizer.json"))
    return model


def text_features(model, token_ids):
    padded = torch.tensor([ids + [0] * (64 - len(ids)) for ids in token_ids])
    return normalize(model.get_text_features(input_ids=padded).pooler_output, dim=1)


def test_only_the_short_name_of_siglip2_reads_text():
    others = ["dinov2-small", "resnet18.a1_in1k", "vit_base_patch16_siglip_224.v2_webli"]
    assert list(filter(reads_text, [NAME, *others])) == [NAME]
    with pytest.raises(FieldmarkError, match="dinov2-small cannot read text"):
        encode_texts("dinov2-small", ["jay"])


def test_features_are_those_of_the_whole_model(reference):
    tokens = {"Blue JAY": [3, 4, 1], "": [1], "jay " * 99: [4] * 63 + [1], "<eos>": [2, 5, 2, 1]}
    expected = text_features(reference, list(tokens.values()) * 9)
    assert_close(encode_texts(NAME, list(tokens) * 9), expected)
    assert encode_texts(NAME, []).shape == (0, 24)


def test_encoding_reports_progress_and_leaves_no_trace(reference, monkeypatch, capfd):
    towers, reports, load = [], [], text._load_tower

    def recording(*files):
        towers.append(weakref.ref(tower := load(*files)))
        return tower

    callback = progress.Callback()
    callback.on_progress = lambda *report: reports.append(report)
    monkeypatch.setattr(text, "_load_tower", recording)
    state = torch.get_rng_state()
    capfd.readouterr()
    gc.disable()
    try:
        with progress.using(progress.callbacks, [callback]):
            features = encode_texts(NAME, ["jay"] * 33)
        assert towers[0]() is None
    finally:
        gc.enable()
    assert reports == [("Reading class names", done, 33) for done in (32, 33)]
    assert torch.equal(torch.get_rng_state(), state)
    assert not features.requires_grad
    assert capfd.readouterr() == ("", "")


def test_missing_files_are_explained_offline(empty_cache):
    with pytest.raises(FieldmarkError, match=r"text encoder.*not cached.*network access\.$"):
        encode_texts(NAME, ["jay"])


@pytest.mark.hub
@pytest.mark.skipif("FIELDMARK_LARGE_DOWNLOADS" not in os.environ, reason="downloads 1.5 GB")
@torch.no_grad()
def test_siglip2_matches_transformers():
    from transformers import AutoTokenizer

    texts = ["A photo of a Grünfink.", "Audi A5 Coupe, 2012", "jay " * 99, "an <eos> <pad>"]
    tokenizer = AutoTokenizer.from_pretrained(REPOSITORY, split_special_tokens=True)
    token_ids = tokenizer([each.lower() for each in texts], truncation=True, max_length=64)
    assert not {0, 1} & set(token_ids.input_ids[-1][:-1])
    expected = text_features(SiglipModel.from_pretrained(REPOSITORY), token_ids.input_ids)
    assert_close(encode_texts(NAME, texts), expected, atol=1e-4, rtol=0)
