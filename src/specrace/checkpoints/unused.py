"""Tensors that a checkpoint holds and its model does not use.

Most are a sign that the model would run wrongly: a bias that the config does not declare, a norm of another
architecture, a quantiser's scales. Only those that are known to play no part in predicting text may be left out.
"""

import re
from collections.abc import Iterable

from specrace.errors import SpecraceError

_HARMLESS = (
    # Older releases of transformers saved these tables, which follow from the config.
    r"(^|\.)(inv_freq|cos_cached|sin_cached|position_ids|_float_tensor|masked_bias|causal_mask)$",
    r"\.(attn|attention)\.bias$",  # This is GPT-2's name for its causal mask.
    r"\._extra_state$",  # NVIDIA's Transformer Engine keeps training state here.
    r"\.(k|v|kv)_scale$",  # These are for a cache in fp8, which we never use.
    # These parts of a multimodal model read or write other things than text.
    r"(^|\.)(visual|(vision|audio|image|video)_\w+|embed_(vision|audio)|(multi_modal|mm)_projector)(\.|$)",
    # These are heads for multi-token prediction, reinforcement learning and sentence pairs.
    r"(^|\.)(mtp(_\w+)?|v_head|value_head|multiple_choice_head|pooler|seq_relationship)\.",
)


def is_harmless(tensor_name: str) -> bool:
    return any(re.search(pattern, tensor_name) for pattern in _HARMLESS)


def refuse_unused(tensor_names: Iterable[str], model_name: str, config_name: str) -> None:
    if unused := sorted(name for name in tensor_names if not is_harmless(name)):
        others = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
        raise SpecraceError(
            f"{model_name} has the tensor {unused[0]}{others}, which the model in its {config_name} does not use, so "
            f"its text would be wrong; use weights and a {config_name} of the same model"
        )
