"""Tiny checkpoints that always give the same reply."""

from support.tiny import CONFIG, EOS, LETTERS, write_model, write_tokenizer


def write_script(folder, pieces, *, others=LETTERS, is_endless=False):
    """Write a model that says these pieces, one token each. Its vocabulary is filled up from `others`."""

    def edit(tensors):
        for name, values in tensors.items():
            values[:] = "norm" in name  # The layers add nothing, so each token alone decides the next.
        embeddings, output = tensors["model.embed_tokens.weight"], tensors["lm_head.weight"]
        for token in range(CONFIG["vocab_size"]):
            embeddings[token, token if token <= len(pieces) else 0] = 1
        for place, token in enumerate([*range(1, len(pieces) + 1), 1 if is_endless else EOS]):
            output[token, place] = 8

    write_model(folder, edit=edit, max_position_embeddings=500_000)
    write_tokenizer(folder, [*pieces, *others][: CONFIG["vocab_size"] - 1])
    return folder
