"""A trained head drafts inside `model.generate`. transformers loads no MTP head, so that comes from the files."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from specrace import SpecraceError, Speculative

TRAINED = Path(__file__).parents[2] / "speculation/heads/trained"
PROMPTS = torch.tensor(json.loads((TRAINED / "expected.json").read_text())["prompts"][:2])
GREEDY = {"do_sample": False, "max_new_tokens": 20}


def assert_drafts_well(model, draft):
    speculative = Speculative(draft, tree="chain:3")
    assert torch.equal(
        model.generate(PROMPTS, **GREEDY, custom_generate=speculative), model.generate(PROMPTS, **GREEDY)
    )
    assert all(stats.accepted_tokens >= 10 for stats in speculative.stats)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(TRAINED / "target", tmp_path / "target")


@pytest.mark.parametrize("draft", ["auto", TRAINED / "eagle3"])
def test_the_output_is_that_of_generate(draft):
    assert_drafts_well(AutoModelForCausalLM.from_pretrained(TRAINED / "target", dtype=torch.float32), draft)


def test_a_quantised_model_may_have_a_head_of_floats(folder):
    model, file = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"quantization_config": {"quant_method": "awq"}}))
    assert_drafts_well(model, "mtp")


@pytest.mark.parametrize("change", ["no name", "no weights", "another model"])
def test_mtp_is_refused_without_the_models_own_files(folder, change):
    model, file = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), folder / "config.json"
    if change == "no name":
        model.name_or_path = ""
    elif change == "no weights":
        (folder / "model.safetensors").unlink()
    else:
        file.write_text(json.dumps(json.loads(file.read_text()) | {"hidden_size": 128}))
    with pytest.raises(SpecraceError, match="whose files include its MTP head"):
        model.generate(PROMPTS, **GREEDY, custom_generate=Speculative("mtp"))
