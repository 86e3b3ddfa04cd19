"""The GPU kernels give the digests that the CPU's are pinned to, whichever variant and size of work-group they use."""

import pytest
import test_known_bits as known
from support import gpu
from support.gguf_models import WHOLE_BLOCKS, write_gguf
from support.native import FORMATS, assert_same_bits, load, score_text, some_tokens

from specrace.backends.gpu.variants import PLAIN, VARIANTS, Tuning

OTHER_VARIANTS = [name for name in VARIANTS if name != "tile 8"]


def digest(path, weights, text, tuning=gpu.USUAL):
    return known.digest(score_text(gpu.load(path, weights, tuning), text))


def tuning_of(variant, threads=64):
    if not VARIANTS[variant].runs_on(gpu.require_device().info):
        pytest.skip(f"{gpu.DEVICE} cannot run {variant}")
    return Tuning.of(variant, threads)


@pytest.mark.parametrize("format", FORMATS)
def test_each_format(tmp_path, format):
    assert digest(*known.format_case(tmp_path, format)) == known.LOGITS[format]


@pytest.mark.parametrize("name", known.FAMILY_LOGITS)
def test_each_family(tmp_path, name):
    cases = [known.family_case(tmp_path, name, weights) for weights in ("stored", "q4")]
    assert tuple(digest(*case) for case in cases) == known.FAMILY_LOGITS[name]


@pytest.mark.parametrize("variant", ["tile 8", PLAIN])
@pytest.mark.parametrize(("dtype", "weights"), known.GGUF_LOGITS)
def test_each_type_of_gguf_file(tmp_path, dtype, weights, variant):
    assert digest(*known.gguf_case(tmp_path, dtype, weights), Tuning.of(variant)) == known.GGUF_LOGITS[dtype, weights]


@pytest.mark.parametrize(("name", "dtype"), known.LONG_LOGITS)
def test_a_long_text(tmp_path, name, dtype):
    assert digest(*known.long_case(tmp_path, name, dtype)) == known.LONG_LOGITS[name, dtype]


@pytest.mark.parametrize(("where", "format"), known.DENORMAL_LOGITS)
def test_denormals(tmp_path, where, format):
    assert digest(*known.denormal_case(tmp_path, where, format)) == known.DENORMAL_LOGITS[where, format]


@pytest.mark.parametrize("format", ["bf16", "q4"])
@pytest.mark.parametrize("variant", OTHER_VARIANTS)
def test_each_variant_where_no_size_is_whole_blocks(tmp_path, variant, format):
    assert digest(*known.format_case(tmp_path, format), tuning_of(variant)) == known.LOGITS[format]


@pytest.mark.parametrize("variant", OTHER_VARIANTS)
def test_each_variant_on_rows_that_take_several_rounds_of_a_relay(tmp_path, variant):
    """Between them, the two types have runs of both lengths, minimums, and planes of high bits."""
    sizes = WHOLE_BLOCKS | {"intermediate_size": 17 * 256}
    write_gguf(path := tmp_path / "model.gguf", "Q4_K", types={"ffn_down": "Q6_K"}, **sizes)
    text = some_tokens(37)
    assert_same_bits(score_text(gpu.load(path, tuning=tuning_of(variant)), text), score_text(load(path), text))


@pytest.mark.parametrize("threads", [32, 256])
@pytest.mark.parametrize("name", ["qwen3_5_moe", "gemma4_e", "gpt_oss", "lfm2_moe"])
def test_other_sizes_of_work_group(tmp_path, name, threads):
    case = known.family_case(tmp_path, name, "stored")
    assert digest(*case, Tuning.of("tile 8", threads)) == known.FAMILY_LOGITS[name][0]
