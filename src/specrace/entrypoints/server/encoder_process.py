"""The program that runs one embedding or reranking model with sentence-transformers, for `encoders.Encoder`.

Its first message holds the model's sizes, and each later one answers a call. A message that is a string is an error.
"""

import os
import re
import signal
import sys
import threading
from multiprocessing.connection import Connection
from typing import Any, NoReturn


class _Model:
    """An input is a text or, for a reranker, a query and a document."""

    def __init__(self, folder: str, task: str) -> None:
        from sentence_transformers import CrossEncoder, SentenceTransformer

        self._is_reranker = task == "reranking"
        kind = CrossEncoder if self._is_reranker else SentenceTransformer
        options: dict[str, Any] = {"device": "cpu", "local_files_only": True, "trust_remote_code": False}
        model: Any = kind(folder, **options, model_kwargs={"use_safetensors": True})
        if not {*model.modalities} <= {"text", "message"}:  # The library would open an input that is a URL or a path.
            raise ValueError("it also reads pictures or sound, and only models of text are served")
        if not hasattr(model[0], "processing_kwargs"):
            raise ValueError("its first module is not a transformer")
        # The library gives any other model a scoring head with random weights.
        if self._is_reranker and type(model[0].model).__name__ not in (model[0].config.architectures or ()):
            raise ValueError("it was not trained to rerank")
        self._model, self._prompt = model, model.prompts.get(model.default_prompt_name)
        controls = [token.content for token in model.tokenizer.added_tokens_decoder.values() if token.special]
        self._control_start = re.compile(f"(?={'|'.join(map(re.escape, controls)) or '(?!)'}).")

    def sizes(self) -> tuple[int, int, int]:
        """Return the tokens of an empty input, those of the longest, and the numbers in a result."""
        empty, max_length = [("", "") if self._is_reranker else ""], self._model.max_seq_length
        width = self.encode(empty, max_length).shape[1]
        if self._is_reranker and width != 1:
            raise ValueError(f"it gives {width} scores for a document, and a reranker gives one")
        return self.count(empty)[0], max_length, width

    def count(self, inputs: list[Any]) -> list[int]:
        options = {"prompt": self._prompt, "processing_kwargs": {"text": {"truncation": False, "max_length": None}}}
        return [int(self._model.preprocess([item], **options)["attention_mask"].sum()) for item in self._plain(inputs)]

    def encode(self, inputs: list[Any], max_length: int) -> Any:
        run = self._model.predict if self._is_reranker else self._model.encode
        results = run(self._plain(inputs), processing_kwargs={"text": {"max_length": max_length}})
        return results.reshape(len(inputs), -1)

    def _plain(self, inputs: list[Any]) -> list[Any]:
        """A space within each control token keeps a document from ending its part of the model's prompt."""
        if not self._is_reranker:
            return inputs
        return [tuple(self._control_start.sub(r"\g<0> ", text) for text in pair) for pair in inputs]


def _serve(connection: Connection, folder: str, task: str, num_threads: int) -> None:
    import torch

    torch.load = _refuse_pickle  # The library has no such switch for the modules that follow the transformer.
    torch.set_num_threads(1)
    model = _Model(folder, task)
    sizes = model.sizes()
    # Beside a busy decoder, loading at this priority would take minutes. On Linux each thread has its own priority,
    # which it inherits, so torch starts its threads only now.
    os.nice(19)
    torch.set_num_threads(num_threads)
    connection.send(sizes)
    while True:
        method, *arguments = connection.recv()
        try:
            result = getattr(model, method)(*arguments)
        except Exception as error:
            result = type(error).__name__  # The error's message might quote an input, and goes to the log.
        connection.send(result)


def _refuse_pickle(*arguments: object, **options: object) -> NoReturn:
    raise ValueError("it has pickle weights, which can run code and are never loaded; convert them to safetensors")


def _end_with_server() -> None:
    """Nothing is written to the standard input, so it ends when the server does."""
    os.read(0, 1)
    os._exit(0)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # systemd signals every process, while open requests still need us.
    threading.Thread(target=_end_with_server, daemon=True).start()
    server = Connection(int(sys.argv[1]))
    try:
        _serve(server, *server.recv())
    except Exception as error:
        server.send(str(error).strip().partition("\n")[0] or type(error).__name__)
