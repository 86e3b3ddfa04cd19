"""Each kind of head gives the draft logits of its reference implementation, on random weights.

A wrong tap, norm or shift never changes the text, so only such a comparison shows it. reference_logits.json names the
code that gave each kind's numbers.
"""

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


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("eagle3_speculators", {"eagle_aux_hidden_state_layer_ids": [2, 5, 8]}),
        ("eagle3_speculators", {"norm_before_residual": False}),
        ("eagle3_speculators_norm_output", {"norm_output": False}),
        ("eagle3_angelslim", {"rope_theta": 900.0}),
        ("dflash", {"block_size": 5}),
        ("dflash_sliding", {"sliding_window": 8}),
    ],
)
def test_the_comparison_notices_one_wrong_setting(tmp_path, kind, changes):
    with pytest.raises(AssertionError, match="at node"):
        assert_matches_reference(engine_for(tmp_path, kind, **changes), kind)
