"""Each kind of head gives the draft logits of its reference implementation, on random weights.

A wrong tap, norm or shift never changes the text, so only such a comparison shows it. reference_logits.json names the
code that gave each kind's numbers.
"""

import json

import pytest
from support.head_checkpoints import KINDS, PICKLED, write_pair
from support.head_recording import TREE, assert_matches_reference

from specrace import Engine


def engine_for(folder, kind, **changes):
    if kind in PICKLED:
        pytest.importorskip("torch")
    return Engine(*write_pair(folder, kind, **changes), tree=TREE, draft_weights="stored", backend="native", threads=1)


@pytest.mark.parametrize("kind", KINDS)
def test_draft_logits_equal_the_references_over_rounds_with_rejections(tmp_path, kind):
    engine = engine_for(tmp_path, kind)
    assert_matches_reference(engine, kind)
    assert_matches_reference(engine, kind, first_round=4)  # This prompt's start is in the prefix cache.
    engine.clear_cache()
    assert_matches_reference(engine, kind, first_round=4)  # It is long enough for a head to store rows in prefill.


def test_dflash_2_in_the_dialect_of_speculators_is_the_same_head(tmp_path):
    own = {key: value for key, value in KINDS["dflash2"].config["dflash_config"].items() if key != "target_layer_ids"}
    target, head = write_pair(tmp_path, "dflash2")
    config = KINDS["dflash_speculators"].config | own | {"speculators_model_type": "dflash2", "draft_vocab_size": 77}
    config |= {"architectures": ["DFlash2DraftModel"], "aux_hidden_state_layer_ids": [1, 5, 9]}
    (tmp_path / "head/config.json").write_text(json.dumps(config))
    assert_matches_reference(Engine(target, head, tree=TREE, draft_weights="stored", threads=1), "dflash2")


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("eagle3_speculators", {"eagle_aux_hidden_state_layer_ids": [2, 5, 8]}),
        ("eagle3_speculators", {"norm_before_residual": False}),
        ("eagle3_speculators_norm_output", {"norm_output": False}),
        ("eagle3_angelslim", {"rope_theta": 900.0}),
        ("dflash", {"block_size": 5}),
        ("dflash_sliding", {"sliding_window": 8}),
        ("dflash2", {"dflash_config": KINDS["dflash2"].config["dflash_config"] | {"selector_top_k": 15}}),
        ("dflash2_sliding", {"is_causal": None}),
        ("dflash2_sliding_gguf", {"target_layers": [2, 7]}),
        ("dflash_sliding_gguf", {"embedding_scale": None}),
        ("dspark_speculators_gguf", {"sample_from_anchor": False}),
        ("eagle3_speculators_gguf", {"norm_before_residual": False}),
        ("assistant_keys_as_values_gguf", {"rope.freq_base_swa": 400.0}),
    ],
)
def test_the_comparison_notices_one_wrong_setting(tmp_path, kind, changes):
    with pytest.raises(AssertionError, match="at node"):
        assert_matches_reference(engine_for(tmp_path, kind, **changes), kind)


@pytest.mark.parametrize(
    ("name", "index"),
    [
        ("layers.1.mlp_conv.base_kernel", (1, 1)),  # The output's convolution forgets the row before.
        ("layers.0.attention_conv.kernel_projection.weight", slice(9)),  # One of a row's four kernels is fixed.
        ("candidate_selector.predecessor_codebook", ...),
    ],
)
def test_the_comparison_notices_one_missing_part_of_dflash_2(tmp_path, name, index):
    def edit(tensors):
        tensors[name][index] = 0

    with pytest.raises(AssertionError, match="at node"):
        assert_matches_reference(engine_for(tmp_path, "dflash2", edit=edit), "dflash2")
