"""Llama 1 to 3, and the models that share its model type, such as SmolLM2."""

from typing import Any

from specrace.checkpoints.gguf.metadata import GgufLayout
from specrace.models.dense import attention_biases, dense_spec, flag
from specrace.models.spec import ModelSpec, TensorNames

TENSOR_NAMES: TensorNames = {
    "embedding": ("model.embed_tokens", "token_embd"),
    "attention_norm": ("model.layers.{}.input_layernorm", "blk.{}.attn_norm"),
    "query": ("model.layers.{}.self_attn.q_proj", "blk.{}.attn_q"),
    "key": ("model.layers.{}.self_attn.k_proj", "blk.{}.attn_k"),
    "value": ("model.layers.{}.self_attn.v_proj", "blk.{}.attn_v"),
    "output": ("model.layers.{}.self_attn.o_proj", "blk.{}.attn_output"),
    "mlp_norm": ("model.layers.{}.post_attention_layernorm", "blk.{}.ffn_norm"),
    "gate": ("model.layers.{}.mlp.gate_proj", "blk.{}.ffn_gate"),
    "up": ("model.layers.{}.mlp.up_proj", "blk.{}.ffn_up"),
    "down": ("model.layers.{}.mlp.down_proj", "blk.{}.ffn_down"),
    "query+key+value": ("blk.{}.attn_qkv",),
    "final_norm": ("model.norm", "output_norm"),
    "lm_head": ("lm_head", "output"),
}
_END_TOKENS = "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"
GGUF = GgufLayout("llama", _END_TOKENS, interleaved=True)


def read_spec(config: dict[str, Any]) -> ModelSpec:
    biased = attention_biases(config) + (["gate", "up", "down"] if flag(config, "mlp_bias") else [])
    return dense_spec({"max_position_embeddings": 2048} | config, TENSOR_NAMES, biased=biased)
