"""What `--draft auto` stands for: the model's own head, one beside it, a published one, or a small sibling.

A sibling goes by the target's config, so that fine-tunes and local copies find theirs too. A head reads one model's
hidden states, so it goes by the names that the model has, in its header as well as on the hub or the disk.
"""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from specrace.backends.base import Backend
from specrace.backends.loader import ModelInfo
from specrace.checkpoints import Checkpoint, layout
from specrace.checkpoints.gguf import choices
from specrace.checkpoints.hub_cache import CachedRevision
from specrace.errors import SpecraceError
from specrace.speculation.drafters.registry import Keyword, Pretrained
from specrace.speculation.heads.loading import MtpHead

if TYPE_CHECKING:
    from specrace.checkpoints.gguf.gguf_checkpoint import GgufCheckpoint


class _Sibling(NamedTuple):
    model_types: str  # The targets' types, with those of the multimodal models around them.
    vocab_sizes: tuple[int, ...]
    num_weights: float
    base: str
    chat: str


_SIBLINGS = [
    _Sibling("llama", (49152,), 135e6, "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    _Sibling("llama", (128256,), 1.24e9, "meta-llama/Llama-3.2-1B", "meta-llama/Llama-3.2-1B-Instruct"),
    _Sibling("qwen2 qwen2_moe", (151936, 152064), 494e6, "Qwen/Qwen2.5-0.5B", "Qwen/Qwen2.5-0.5B-Instruct"),
    _Sibling("qwen3 qwen3_moe", (151936,), 596e6, "Qwen/Qwen3-0.6B-Base", "Qwen/Qwen3-0.6B"),
    _Sibling(
        "qwen3_5 qwen3_5_text qwen3_5_moe qwen3_5_moe_text",
        (248320,),
        0.8e9,
        "Qwen/Qwen3.5-0.8B-Base",
        "Qwen/Qwen3.5-0.8B",
    ),
    _Sibling("gemma3 gemma3_text", (262144, 262208), 268e6, "google/gemma-3-270m", "google/gemma-3-270m-it"),
    _Sibling(
        "gemma4 gemma4_text gemma4_unified gemma4_unified_text",
        (262144,),
        4.6e9,  # Half of these are per-layer embeddings, which cost memory but little time.
        "google/gemma-4-E2B",
        "google/gemma-4-E2B-it",
    ),
    _Sibling(
        "granite granitemoe granitemoeshared",
        (49152, 49155, 49159),
        430e6,
        "ibm-granite/granite-3.1-1b-a400m-base",
        "ibm-granite/granite-3.1-1b-a400m-instruct",
    ),
    _Sibling(
        "mistral mistral3 ministral3",
        (131072,),
        3.43e9,
        "mistralai/Ministral-3-3B-Base-2512",
        "mistralai/Ministral-3-3B-Instruct-2512-BF16",  # The repository without the suffix holds FP8 weights.
    ),
    _Sibling("lfm2 lfm2_moe", (65536,), 354e6, "LiquidAI/LFM2.5-350M-Base", "LiquidAI/LFM2.5-350M"),
    _Sibling("gpt2", (50257,), 82e6, "distilbert/distilgpt2", "distilbert/distilgpt2"),
]
_MIN_SIZE_RATIO = 2.5  # A draft any closer to its target in size costs more than it saves.


def small_sibling(model_type: str, vocab_size: int, num_weights: int, *, chats: bool) -> str | None:
    """Return the name of a target's default draft. In a mixture of experts, `num_weights` counts the active ones."""
    for sibling in _SIBLINGS:
        is_family = model_type in sibling.model_types.split() and vocab_size in sibling.vocab_sizes
        if is_family and num_weights >= _MIN_SIZE_RATIO * sibling.num_weights:
            return sibling.chat if chats else sibling.base
    return None


class _PublishedHead(NamedTuple):
    model: str
    family: str
    hidden_size: int
    head: str
    # Ollama's converter writes no name. If this is set, the family has no other chat model of this width and depth.
    num_layers: int = 0


_HEADS = [
    _PublishedHead("gemma-4-E2B-it", "gemma4", 1536, "google/gemma-4-E2B-it-assistant", 35),
    _PublishedHead("gemma-4-E4B-it", "gemma4", 2560, "google/gemma-4-E4B-it-assistant", 42),
    _PublishedHead("gemma-4-12B-it", "gemma4", 3840, "google/gemma-4-12B-it-assistant", 48),
    _PublishedHead("gemma-4-26B-A4B-it", "gemma4", 2816, "google/gemma-4-26B-A4B-it-assistant", 30),
    _PublishedHead("gemma-4-31B-it", "gemma4", 5376, "google/gemma-4-31B-it-assistant", 60),
    _PublishedHead("Qwen3-1.7B", "qwen3", 2048, "AngelSlim/Qwen3-1.7B_eagle3"),
    _PublishedHead("Qwen3-4B", "qwen3", 2560, "deepseek-ai/eagle3_qwen3_4b_ttt7"),
    _PublishedHead("Qwen3-8B", "qwen3", 4096, "deepseek-ai/eagle3_qwen3_8b_ttt7"),
    _PublishedHead("Qwen3-14B", "qwen3", 5120, "deepseek-ai/eagle3_qwen3_14b_ttt7"),
    _PublishedHead("Llama-3.1-8B-Instruct", "llama", 4096, "lmsys/SGLang-EAGLE3-Llama-3.1-8B-Instruct-SpecForge"),
    _PublishedHead("gpt-oss-20b", "gpt_oss", 2880, "RedHatAI/gpt-oss-20b-speculator.eagle3", 24),
]
# A copy has the model's name, with perhaps its publisher before it and words about its format after it.
_COPY = r"(.*_)?(meta-|google-|openai-)?{}(-awq|-compatible|-instruct)*"  # Qwen's own headers add these last words.
_HEADER_NAME = re.compile(r"general\.(name|base_model\.\d+\.(name|repo_url))")


class HeadBeside(Pretrained):
    """A file that is named like a head for the target. If its header shows a whole model, it is of no use."""

    def refusal(self) -> SpecraceError:
        return SpecraceError(f"{self} is a whole model, and not a head")


def default_drafts(
    target: ModelInfo, backend: Backend | None = None, *, with_heads: bool = True
) -> list[Keyword | Pretrained]:
    """Return the drafts to try, in order. Nothing is downloaded, and `backend` is needed only if there is no spec."""
    if (sizes := backend or target.spec) is None:
        return []
    drafts: list[Keyword | Pretrained] = []
    if with_heads and MtpHead.may_exist(target.checkpoint):
        drafts.append(Keyword.MTP)
    elif with_heads:
        drafts += map(HeadBeside, _heads_beside(target.checkpoint))
        if head := published_head(target, sizes.hidden_size):
            drafts.append(Pretrained(head))
    chats = target.tokenizer.has_chat_template
    sibling = small_sibling(target.model_type, sizes.vocab_size, target.num_weights, chats=chats)
    return [*drafts, Pretrained(sibling)] if sibling else drafts


def published_head(target: ModelInfo, hidden_size: int) -> str | None:
    """Return the hub id of a head that was trained for this model, or for the one that it says it was made from."""
    stated, is_gguf = _stated_names(target.checkpoint), target.checkpoint is not None and target.checkpoint.is_gguf
    names = [choices.without_format(name) for name in (*target.name.split(":"), *stated)]
    family = target.model_type.removesuffix("_text").removesuffix("_unified")
    for entry in _HEADS:
        pattern = re.compile(_COPY.format(re.escape(entry.model.lower())))
        is_unnamed = is_gguf and not stated and target.spec is not None and len(target.spec.layers) == entry.num_layers
        is_alike = family == entry.family and hidden_size == entry.hidden_size
        if is_alike and (is_unnamed or any(map(pattern.fullmatch, names))):
            return entry.head
    return None


def _stated_names(checkpoint: "Checkpoint | GgufCheckpoint | None") -> list[str]:
    if checkpoint is None:
        return []
    if isinstance(checkpoint, Checkpoint):
        names = [checkpoint.config.get("_name_or_path"), checkpoint.base.name]  # The latter differs for an adapter.
    else:
        names = [value for key, value in checkpoint.metadata.items() if _HEADER_NAME.fullmatch(key)]
    return [name for name in names if isinstance(name, str) and name]


def _heads_beside(checkpoint: "Checkpoint | GgufCheckpoint | None") -> Iterator[str]:
    """Yield one file of each kind of head that lies with a GGUF model. In a folder, it must have the model's name."""
    if checkpoint is None or isinstance(checkpoint, Checkpoint):
        return
    folder, [own, *_] = checkpoint.location
    files: Collection[str] = {*folder.files, *(folder.listing if isinstance(folder, CachedRevision) else ())}
    if not folder.files:  # The model was named by the path of its file.
        with suppress(OSError):
            files = [path.name for path in folder.path.iterdir()]
    is_repository, model = type(folder) is not layout.Folder, choices.without_format(own)
    by_kind: dict[str, list[str]] = {}
    for file in {choices.parts_of(file)[0] for file in files if layout.has_gguf_suffix(file)}:
        head = choices.head_named(file)
        if head and choices.without_format(file) != model and (is_repository or head[1] == model):
            by_kind.setdefault(head[0], []).append(file)
    for kind in filter(by_kind.__contains__, choices.HEAD_KINDS):
        # A file that is on the disk comes first, and then one in the format in which heads run by default.
        file = min(by_kind[kind], key=lambda file: (bool(folder.absent([file])), "q8_0" not in file.lower(), file))
        yield f"{folder.name}:{file}" if folder.files else str(folder.path / file)
