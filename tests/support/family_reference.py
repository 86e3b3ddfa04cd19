"""What transformers computes from a folder of `write_family`."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, Mxfp4Config

_VISION_PARTS = ("visual", "vision", "multi_modal_projector")


def reference_model(folder):
    """In fp32. Every tensor of the text model must come from the folder, and none of the folder's may be unknown."""
    config = AutoConfig.from_pretrained(folder)
    auto = AutoModelForImageTextToText if hasattr(config, "text_config") else AutoModelForCausalLM
    options = {"quantization_config": Mxfp4Config(dequantize=True)} if hasattr(config, "quantization_config") else {}
    model, report = auto.from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
        **options,
    )
    missing = [name for name in report["missing_keys"] if not any(part in name for part in _VISION_PARTS)]
    assert not missing, missing
    assert not report["unexpected_keys"], report["unexpected_keys"]
    return model.float().eval()


def reference_logits(folder, tokens):
    """One row for each token. LongRoPE takes its long factors only for more tokens than its original length."""
    with torch.no_grad():
        return reference_model(folder)(input_ids=torch.tensor([list(tokens)]), use_cache=False).logits[0].numpy()
