"""Tiny checkpoints that always give the same reply."""

import tokenizers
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


def write_byte_script(folder, pieces):
    """Write a model that says these pieces of UTF-8, one token each. A piece may be part of a character."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and chr(byte) != " "]
    stand_ins = {byte: 256 + index for index, byte in enumerate(sorted(set(range(256)) - set(printable)))}
    spellings = [piece.decode("latin-1").translate(stand_ins) for piece in pieces]
    write_script(folder, spellings, others=[letter for letter in LETTERS if letter not in spellings])
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder
