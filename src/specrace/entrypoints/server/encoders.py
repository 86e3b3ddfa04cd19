"""Embedding and reranking models, each of which runs in a child process at the lowest priority.

So torch's threads and memory stay out of the server, decoding comes first, and closing a model frees all that it took.
"""

import asyncio
import os
import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Pipe
from typing import Any, Literal

from specrace.checkpoints import layout
from specrace.checkpoints.downloads import Task
from specrace.checkpoints.hub_cache import CachedRevision
from specrace.entrypoints.server import encoder_process
from specrace.errors import MachineError, SpecraceError
from specrace.utils.extras import require_extra
from specrace.utils.machine import usable_cores

_LIBRARY_BYTES = 550 * 10**6  # Beside the weights of MiniLM, the process took up to 530 MB.
_NEEDED_FILE = re.compile(r"(?!onnx/|openvino/)(.*/)?(model(-\d+-of-\d+)?\.safetensors|.*\.(json|txt|model|jinja))")
# Without one of these files, the library would go on with its defaults and give other results.
_SETTINGS = ("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json", *layout.TOKENIZER_FILES)
# Threads that spin while they wait would use up the little time that the process gets beside a decoder.
_ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "TOKENIZERS_PARALLELISM": "false", "OMP_WAIT_POLICY": "PASSIVE"}


def download(name: str) -> None:
    """Fetch the settings, the tokenizer and the safetensors weights, unless they are on disk."""
    from specrace.checkpoints.hub import Snapshot

    _require_library()
    if _on_disk(name) is None:
        snapshot = Snapshot.current(name)
        if not snapshot.has_model_weights:
            raise layout.no_weights(name)
        # The settings come last, so that a broken download does not pass for a whole one.
        snapshot.download(sorted(_needed(snapshot.files), key=_SETTINGS.__contains__))
        snapshot.download_small_files()


def memory_needed(name: str) -> int:
    path = _folder(name).path
    with layout.reporting_unreadable(name):
        files = _needed(file.relative_to(path).as_posix() for file in path.rglob("*.safetensors"))
        return _LIBRARY_BYTES + sum((path / file).stat().st_size for file in files)


class Encoder:
    """A loaded model. An input has from `min_length` to `max_length` tokens, and its result has `width` numbers."""

    def __init__(self, name: str, task: Task, threads: int | None) -> None:
        _require_library()
        folder = str(_folder(name).path)
        self._turns = defaultdict[str, asyncio.Lock](asyncio.Lock)
        self._calls = ThreadPoolExecutor(1)
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", encoder_process.__file__, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | _ENVIRONMENT,
                # Ctrl-C does not reach another group. In another session, Linux would ignore the low priority.
                process_group=0,
            )
        sizes = self._exchange((folder, task, threads or usable_cores()))
        if isinstance(sizes, str):
            self.close()
            raise SpecraceError(f"cannot load {name} for {task}: {sizes.replace(folder, name)}")
        self.min_length: int = sizes[0]
        self.max_length: int = sizes[1]
        self.width: int = sizes[2]

    async def call(self, account: str, method: Literal["count", "encode"], *arguments: object) -> Any:
        """Call a method of the process's model. An account has one call in line at a time, so the keys take turns."""
        async with self._turns[account]:
            result = await asyncio.wrap_future(self._calls.submit(self._exchange, (method, *arguments)))
        if isinstance(result, str):
            raise MachineError(f"the model failed on this request ({result}); send it again")
        return result

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def close(self) -> None:
        self._process.kill()
        self._calls.shutdown()
        with self._process:  # Leaving the block closes the standard input, and waits for the process.
            self._connection.close()

    def _exchange(self, message: object) -> Any:
        try:
            self._connection.send(message)
            return self._connection.recv()
        except (EOFError, OSError):
            self._process.kill()
            self._process.wait()  # The next request must find that the process has ended.
            return "its process has ended, perhaps for lack of memory"


def _require_library() -> None:
    require_extra("a model for embedding or reranking", "sentence_transformers", "retrieval")


def _needed(files: Iterable[str]) -> list[str]:
    return list(filter(_NEEDED_FILE.fullmatch, files))


def _on_disk(name: str) -> layout.Folder | None:
    with layout.reporting_unreadable(name):
        if (path := layout.expanded(name)).is_dir():
            return layout.Folder.listed(name, path)
    if (cached := CachedRevision.main(name)) is None:
        return None
    needed = [layout.CONFIG, *filter(cached.may_have, _SETTINGS), *(cached.shards() or [layout.WEIGHTS])]
    return None if cached.absent(needed) else cached


def _folder(name: str) -> layout.Folder:
    if (folder := _on_disk(name)) is None:
        raise SpecraceError(f"{name} is not a folder or fully downloaded; name it when you start the server")
    return folder
