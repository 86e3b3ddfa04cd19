"""A made-up family: Llama with its own tensor names, its own attention scale, and half-size heads in odd layers."""

from specrace.checkpoints.gguf.metadata import GgufLayout
from specrace.models import llama
from specrace.models.dense import dense_spec
from specrace.models.rope import read_rope

TENSOR_NAMES = llama.TENSOR_NAMES | {
    "embedding": ("tokens", "token_embd"),
    "gate": ("blocks.{}.w1", "blk.{}.ffn_w1"),
}
GGUF = GgufLayout("toy", settings={"attention.scale": "attention_scale"})


def read_spec(config):
    spec, layers = dense_spec(config, TENSOR_NAMES), []
    for index, layer in enumerate(spec.layers):
        attention = layer.mixer._replace(scale=config["attention_scale"])
        if index % 2:
            head_dim = attention.head_dim // 2
            attention = attention._replace(
                num_heads=2 * attention.num_heads,
                num_kv_heads=2 * attention.num_kv_heads,
                head_dim=head_dim,
                rope=read_rope(config, head_dim),
            )
        layers.append(layer._replace(mixer=attention))
    return spec._replace(layers=tuple(layers))
