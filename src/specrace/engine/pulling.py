"""Downloads what an engine would download for a model, without loading any weights."""

from collections.abc import Iterator

from specrace.backends.load_config import load_configs
from specrace.backends.loader import open_loader
from specrace.backends.native.native_loader import NativeLoader
from specrace.checkpoints import Checkpoint
from specrace.config import EngineConfig
from specrace.engine.head_loading import open_head
from specrace.speculation.drafters.registry import small_sibling


def pull_model(name: str, *, with_draft: bool) -> Iterator[str]:
    """Yield the name of each model once it is on the disk. One that could not run is refused before its weights."""
    if (head := open_head(name)) is not None and head[1] != "pard":  # PARD is a whole model.
        head[0].tensors()
        yield name
        return
    loader = open_loader(name, load_configs(EngineConfig())[0])
    if not isinstance(loader, NativeLoader):
        Checkpoint.open(name).download()
        yield name
        return
    loader.download()
    yield loader.name
    family, chats = loader.config["model_type"], loader.tokenizer.has_chat_template
    if with_draft and (sibling := small_sibling(family, loader.spec.vocab_size, loader.num_weights, chats=chats)):
        yield from pull_model(sibling, with_draft=False)
