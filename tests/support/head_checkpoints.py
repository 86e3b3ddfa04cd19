"""Tiny random targets with their draft heads, in fp32, with the tensor names and layouts of the published ones.

The same arguments give the same values on every machine. Only the kinds in PICKLED need torch.
"""

import itertools
import json

import numpy as np
from safetensors.numpy import save_file
from support import family_models, tiny
from support.family_gguf import write_family_gguf
from support.head_configs import KINDS, TARGETS, VOCAB_SIZE, WIDTH
from support.head_gguf import split_off_mtp_head, write_head_gguf

__all__ = ["KINDS", "PICKLED", "head_tensors", "write_head", "write_pair"]

PICKLED = [name for name, kind in KINDS.items() if kind.file.endswith((".bin", ".pt"))]
NUM_MEDUSA_HEADS = 4  # As in the published ones, that is more than the config says.
_TAP_KEYS = ("eagle_aux_hidden_state_layer_ids", "aux_hidden_state_layer_ids", "target_layer_ids")


def _flat(config):
    return config | config.get("transformer_layer_config", {}) | config.get("dflash_config", {})


def _num_taps(config, default):
    return next((len(config[key]) for key in _TAP_KEYS if key in config), default)


def _decoder(config):
    """The layers and the last norm of an ordinary model."""
    shapes = tiny.tensor_shapes(config | {"tie_word_embeddings": True})
    return {name.removeprefix("model."): shape for name, shape in shapes.items() if "embed_tokens" not in name}


def _eagle3(config):
    width, num_taps = config["hidden_size"], _num_taps(config, 3)
    tap_width = config.get("target_hidden_size") or width
    shapes = _decoder(config) | {"fc.weight": (width, num_taps * tap_width), "layers.0.hidden_norm.weight": (width,)}
    for name in (f"layers.0.self_attn.{part}_proj.weight" for part in "qkv"):
        shapes[name] = (shapes[name][0], 2 * width)
    if config.get("norm_before_fc"):
        shapes["input_norm.weight"] = (num_taps * tap_width,)
    if config.get("fc_norm"):
        shapes |= {f"fc_norm.{tap}.weight": (tap_width,) for tap in range(num_taps)}
    if "speculators_config" in config or "target_layer_ids" in config:
        return shapes
    return {name.replace("layers.0", "midlayer"): shape for name, shape in shapes.items()}


def _eagle(config):
    shapes = _decoder(config) | {"fc.weight": (WIDTH, 2 * WIDTH)}
    del shapes["norm.weight"], shapes["layers.0.input_layernorm.weight"]
    return shapes | ({"fc.bias": (WIDTH,)} if config.get("bias", True) else {})


def _block(config):
    width, num_taps = config["hidden_size"], _num_taps(config, config["num_hidden_layers"])
    shapes = _decoder(config) | {"fc.weight": (width, num_taps * width), "hidden_norm.weight": (width,)}
    if rank := config.get("markov_rank"):
        shapes["markov_head.markov_w1.weight"] = (VOCAB_SIZE, rank)
        shapes["markov_head.markov_w2.weight"] = (config.get("draft_vocab_size", VOCAB_SIZE), rank)
    if kernel_size := config.get("conv_kernel_size"):
        for layer, half in itertools.product(range(config["num_hidden_layers"]), ["attention", "mlp"]):
            shapes[f"layers.{layer}.{half}_conv.base_kernel"] = (2, kernel_size, width)
            num_outputs = 2 * kernel_size * width // config["conv_group_size"]
            shapes[f"layers.{layer}.{half}_conv.kernel_projection.weight"] = (num_outputs, width)
        for name in "predecessor_codebook", "successor_codebook":
            shapes[f"candidate_selector.{name}"] = (VOCAB_SIZE, config["selector_rank"])
        shapes["candidate_selector.hidden_projection.weight"] = (config["selector_rank"], width)
    if config.get("enable_confidence_head"):
        shapes |= {"confidence_head.proj.weight": (1, width + rank), "confidence_head.proj.bias": (1,)}
    return shapes


def _medusa(config):
    head = {"0.linear.weight": (WIDTH, WIDTH), "0.linear.bias": (WIDTH,), "1.weight": (VOCAB_SIZE, WIDTH)}
    return {f"{index}.{name}": shape for index in range(NUM_MEDUSA_HEADS) for name, shape in head.items()}


def _assistant(config):
    width = config["text_config"]["hidden_size"]
    shapes = family_models.tensor_shapes(config)
    shapes = {name: shape for name, shape in shapes.items() if ".k_" not in name and ".v_" not in name}
    shapes |= {"pre_projection.weight": (width, 2 * WIDTH), "post_projection.weight": (WIDTH, width)}
    if config["use_ordered_embeddings"]:
        shapes["masked_embedding.centroids.weight"] = (config["num_centroids"], width)
    return shapes


_SHAPES = {
    "eagle3": _eagle3,
    "eagle": _eagle,
    "block": _block,
    "medusa": _medusa,
    "assistant": _assistant,
    "pard": tiny.tensor_shapes,
}


def _shuffled_tokens(seed):
    return np.argsort(tiny.random_values((VOCAB_SIZE,), seed, "order"), kind="stable").astype(np.int64)


def _vocabulary(size, seed):
    """`d2t` holds what to add to a draft id, and `t2d` marks the target's ids that the head has."""
    kept = np.sort(_shuffled_tokens(seed)[:size])
    return {"d2t": kept - np.arange(size), "t2d": np.isin(np.arange(VOCAB_SIZE), kept)}


def head_tensors(name, seed=1):
    kind = KINDS[name]
    config = _flat(kind.config)
    shapes, draft_vocab_size = _SHAPES[kind.method](config), config.get("draft_vocab_size", VOCAB_SIZE)
    for tensor, num_rows in {"embed_tokens": VOCAB_SIZE, "lm_head": draft_vocab_size}.items():
        if tensor in kind.own:
            shapes[f"{tensor}.weight"] = (num_rows, config["hidden_size"])
    text = config.get("text_config", {"model_type": "llama"})
    tensors = {key: np.float32(family_models.random_tensor(text, key, shape, seed)) for key, shape in shapes.items()}
    if kind.method == "eagle":  # It stores a copy of the target's embedding.
        embedding = tiny.random_tensors(tiny.CONFIG | TARGETS[kind.target])["model.embed_tokens.weight"]
        tensors["embed_tokens.weight"] = np.float32(embedding)
        tensors["fc.weight"] *= 0.4  # It has no norm between steps, and growing states would magnify rounding errors.
    for key in tensors:  # Trained kernels are near the identity. Larger changes to them would magnify rounding errors.
        if key.endswith("base_kernel"):
            tensors[key][:, 0] += 1
        elif "kernel_projection" in key:
            tensors[key] *= 0.25
    if "d2t" in kind.own:
        tensors |= _vocabulary(draft_vocab_size, seed)
    if config.get("use_ordered_embeddings"):
        tensors["masked_embedding.token_ordering"] = _shuffled_tokens(seed)
    return tensors


def write_head(folder, name, *, edit=None, **changes):
    """`changes` go into the config or the header, and leave the tensors as they are. `edit` may alter those."""
    kind, tensors = KINDS[name], head_tensors(name)
    folder.mkdir(parents=True, exist_ok=True)
    if edit is not None:
        edit(tensors)
    if kind.file == "head.gguf":
        return write_head_gguf(folder / kind.file, kind.method, _flat(kind.config), tensors, **changes)
    (folder / "config.json").write_text(json.dumps(kind.config | changes))
    if name in PICKLED:
        import torch

        torch.save({key: torch.from_numpy(values) for key, values in tensors.items()}, folder / kind.file)
    else:
        save_file(tensors, folder / kind.file, {"format": "pt"})
    if kind.method in ("pard", "assistant"):
        tiny.write_tokenizer(folder)
    return folder


def write_pair(folder, name, *, edit=None, **changes):
    """Write the pair `name` of KINDS, and return the engine's target and draft. The options are for `write_head`."""
    kind = KINDS[name]
    folder.mkdir(parents=True, exist_ok=True)
    if kind.file == "model.gguf":
        target = folder / kind.file
        write_family_gguf(target, kind.target)
    elif kind.target in TARGETS:
        target = tiny.write_model(folder / "target", dtype="F32", **TARGETS[kind.target])
    else:
        target = family_models.write_family(folder / "target", kind.target)
    if name == "mtp_gguf_apart":
        write_family_gguf(folder / "whole.gguf", kind.target)
        return target, str(split_off_mtp_head(folder / "whole.gguf", folder / kind.file))
    return target, "mtp" if kind.method == "mtp" else str(write_head(folder / "head", name, edit=edit, **changes))
