"""LoRA adapters for the tiny models, in the files that PEFT writes."""

import json

import numpy as np
from support.tiny import CONFIG, random_values, tensor_shapes, write_safetensors

Q_PROJ = "model.layers.0.self_attn.q_proj"


def factors(module, rank=2, shape=None):
    """Return random A and B for a matrix of this shape, or of the module's shape in the usual tiny model."""
    outputs, inputs = shape or tensor_shapes(CONFIG)[f"{module}.weight"]
    return (
        (random_values((rank, inputs), module, "A") / 8).astype(np.float32),
        (random_values((outputs, rank), module, "B") / 8).astype(np.float32),
    )


def lora_tensors(module, rank=2, shape=None):
    a, b = factors(module, rank, shape)
    return {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}


def write_adapter(folder, base, tensors=None, **settings):
    """Unless told otherwise, it has rank 2 and scale 2, and changes the first layer's queries."""
    folder.mkdir(parents=True, exist_ok=True)
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": str(base)}
    config |= {"r": 2, "lora_alpha": 4, "target_modules": ["q_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config | settings))
    tensors = lora_tensors(Q_PROJ) if tensors is None else tensors
    named = {f"base_model.model.{name}": values for name, values in tensors.items()}
    write_safetensors(folder / "adapter_model.safetensors", named, "F32")
    return folder
