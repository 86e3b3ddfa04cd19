"""Table models with a small real tokenizer, in the manner of each family."""

import functools
import json

import numpy as np
import pytest
import tokenizers
from support import templates
from support.engines import engine_of
from support.tables import TableBackend
from tokenizers import decoders, models, pre_tokenizers, trainers

from specrace import Drafter, SamplingParams
from specrace.backends.model import Model
from specrace.tokenizer import Tokenizer

TURNS = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]"
KNOWS_TOOLS = "{% if tools %}{{ tools | tojson }} go in <tool_call> tags{% endif %}" + TURNS
THINKS = KNOWS_TOOLS + "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% elif begun %}<think>\n{% endif %}"
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
MISTRAL_MARKERS = ["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "[THINK]", "[/THINK]"]
GEMMA_MARKERS = ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>', "<|tool_response>"]
HARMONY_MARKERS = ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>"]
LFM2_MARKERS = ["<|tool_call_start|>", "<|tool_call_end|>"]
FAMILIES = {  # a template, added tokens that show, and special tokens
    "smol": (TURNS, [], []),
    "spelt": (THINKS, [], []),
    "qwen": (THINKS, MARKERS, []),
    "special": (THINKS, [], MARKERS),
    "llama": ("<|start_header_id|>{% if tools %}{{ tools | tojson }}{% endif %}" + TURNS, [], ["<|python_tag|>"]),
    "pieces": (TURNS, [], []),
    "xml": (templates.XML, MARKERS, []),
    "mistral": (templates.MISTRAL, [], MISTRAL_MARKERS),
    "mistral ids": (templates.MISTRAL_IDS, [], MISTRAL_MARKERS),
    "mistral list": (templates.MISTRAL_LIST, [], MISTRAL_MARKERS),
    "gemma": (templates.GEMMA, [], GEMMA_MARKERS),
    "gemma shown": (templates.GEMMA, GEMMA_MARKERS, []),
    "harmony": (templates.HARMONY, [], HARMONY_MARKERS),
    "harmony without tools": (templates.HARMONY.replace("if tools", "if false"), [], HARMONY_MARKERS),
    "granite": (templates.GRANITE, [], ["<|tool_call|>"]),
    "phi": (templates.PHI, ["<|tool_call|>", "<|/tool_call|>"], []),
    "lfm2": (templates.LFM2, [], LFM2_MARKERS),
    "lfm2.5": (templates.LFM2_5, LFM2_MARKERS, []),
    "smollm3": (templates.SMOLLM3, MARKERS, []),
}
CORPUS = ['{"name": "weather", "arguments": {"city": "Paris", "days": [1, 2], "metric": true}} and then\n\n'] * 2


def trained(family):
    backend = tokenizers.Tokenizer(models.BPE())
    if family == "pieces":  # as SentencePiece does, it puts a space before every text
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
        alphabet = [chr(code) for code in range(33, 127)]
    else:
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(initial_alphabet=alphabet, special_tokens=["<eos>"], show_progress=False)
    backend.train_from_iterator(CORPUS, trainer)
    return backend


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    @functools.cache
    def tokenizer_of(family):
        """A family that is not listed is a template."""
        folder, backend = tmp_path_factory.mktemp("family"), trained(family)
        template, shown, special = FAMILIES.get(family, (family, [], []))
        backend.add_tokens(shown)
        backend.add_special_tokens(special)
        backend.save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<eos>", "chat_template": template}))
        return Tokenizer(folder, "tiny"), backend.get_vocab_size() + 3  # with ids that have no token

    def make(family="smol", *, says=None, blur=0.0):
        """Its logits are random. It writes the text or ids in `says` and then EOS, as far as a grammar lets it."""
        tokenizer, vocab_size = tokenizer_of(family)
        rng = np.random.default_rng(0)
        table = rng.normal(size=(vocab_size, vocab_size)) + blur * rng.normal(size=(vocab_size, vocab_size))
        script, starts = [*(says if isinstance(says, list) else tokenizer.encode_fragment(says or "")), 0], []

        def logits_after(text):
            row = table[text[-1]].copy()
            if says is not None and len(text) > 1:
                starts.append(len(text))  # the first row that is asked for is that of the prompt's last token
                row[script[min(len(text) - starts[0], len(script) - 1)]] += 50
            return row

        return Model(family, TableBackend(logits_after), tokenizer, {}, frozenset([0]))

    return make


class _Peek(Drafter):
    """Ends a request as soon as its prompt is known."""

    class Seen(Exception):
        pass

    def start(self, request):
        raise self.Seen(request.tokens)

    def propose(self, requests, budgets):
        raise AssertionError("the request has ended")


@pytest.fixture(scope="session")
def prompt_of(model_of):
    """Return a function that gives the text of the prompt that a family or a template makes of a chat."""
    model_for = functools.cache(model_of)

    def text(family, messages, variables=None, **fields):
        model = model_for(family)
        with pytest.raises(_Peek.Seen) as seen:
            engine_of(model, _Peek()).generate(messages, SamplingParams(**fields), chat_template_kwargs=variables)
        return "".join(map(model.tokenizer.token_text, seen.value.args[0]))

    return text
