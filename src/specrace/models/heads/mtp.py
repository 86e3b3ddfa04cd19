"""The head for multi-token prediction (MTP) inside Qwen3.5 and its successors: one more layer of the model's kind."""

from specrace.models.heads.spec import HeadSpec
from specrace.models.shapes import Shapes
from specrace.models.spec import AttentionSpec, ModelSpec

MODEL_TYPES = ("qwen3_5_text", "qwen3_5_moe_text")
_NAMES = {
    "fc": ("mtp.fc", "blk.0.nextn.eh_proj"),
    "embedding_norm": ("mtp.pre_fc_norm_embedding", "blk.0.nextn.enorm"),
    "feature_norm": ("mtp.pre_fc_norm_hidden", "blk.0.nextn.hnorm"),
    "final_norm": ("mtp.norm", "blk.0.nextn.shared_head_norm"),
    "embedding": ("mtp.embed_tokens", "blk.0.nextn.embed_tokens"),
    "lm_head": ("mtp.shared_head.head", "blk.0.nextn.shared_head_head"),
}


def read_mtp(target: ModelSpec) -> HeadSpec:
    layer = next(layer for layer in reversed(target.layers) if isinstance(layer.mixer, AttentionSpec))
    names = {
        role: tuple(name.replace("model.layers.", "mtp.layers.") for name in stored)
        for role, stored in target.tensor_names.items()
    }
    width = target.hidden_size
    parts: Shapes = {"fc": (width, 2 * width)}
    parts |= dict.fromkeys(["embedding_norm", "feature_norm", "final_norm"], (width,))
    parts |= dict.fromkeys(["embedding", "lm_head"], (target.vocab_size, width))
    model = target._replace(layers=(layer,), tensor_names=names | _NAMES, ties_embeddings=False)
    return HeadSpec("mtp", model, parts, (len(target.layers),), optional=("embedding", "lm_head"))
