"""A whole back end on NumPy. It is one entry in `BACKENDS`, and the engine knows nothing else about it.

It runs a Llama's files one token at a time, which makes it slow and batch-invariant.
"""

import sys

import numpy as np
import pytest
from support.tiny import CONFIG, random_tensors, write_model, write_safetensors

from specrace import Engine, SamplingParams, SpecraceError
from specrace.backends.base import CacheSize, ForwardOutput
from specrace.backends.loader import BACKENDS, ModelInfo, UnsuitableError
from specrace.backends.model import Model, eos_token_ids
from specrace.backends.resources import HOST
from specrace.engine.api import core_of
from specrace.sampling.host_logits import HostLogits
from specrace.tokenizer import Tokenizer
from specrace.utils.isa import chosen_isa, sampler_kernels

KERNELS = sampler_kernels(chosen_isa())
PARAMS = SamplingParams(seed=1, temperature=0.7, max_tokens=30, ignore_eos=True, trace=True)


class ToyLoader:
    def __init__(self, config, checkpoint):
        if option := config.torch_option:
            raise UnsuitableError(f"{option} needs the transformers back end")
        self.backend_class = ToyBackend
        self.info = ModelInfo(checkpoint.name, "llama", Tokenizer(checkpoint.folder, checkpoint.name), checkpoint)

    def memory(self):
        return {HOST: 2 * sum(file.stat().st_size for file in self.info.checkpoint.files())}

    def load(self, resources, progress):
        name, _, tokenizer, checkpoint, *_ = self.info
        weights = {name: tensor.read_floats() for name, tensor in checkpoint.tensors().items()}
        ends = eos_token_ids(name, tokenizer, checkpoint.config)
        return Model(name, ToyBackend(checkpoint.config, weights), tokenizer, checkpoint.generation_config, ends)


class ToyCache(list):
    """Each slot holds the keys and values of its whole path, as [position][layer]."""

    min_slots = 0

    def keep(self, slot):
        path = self[slot]
        self[:] = [path[:length] for length in range(1, len(path) + 1)]

    def trim(self, num_slots):
        del self[num_slots:]

    def fork(self):
        return ToyCache(self)


class ToyBackend:
    draft_support, logit_tolerance, arithmetic_version = "trees", 0, None

    def __init__(self, config, weights):
        self._weights, self._config = weights, config
        self.vocab_size, self.hidden_size = config["vocab_size"], config["hidden_size"]
        self.num_layers, self.max_positions = config["num_hidden_layers"], config["max_position_embeddings"]
        self.weight_bytes = sum(values.nbytes for values in weights.values())
        self.cache_size = CacheSize(8 * self.num_layers * self.hidden_size)

    def relative_weight_reads(self, num_rows):
        return 1

    def new_cache(self):
        return ToyCache()

    def head_ops(self, weights):
        return ToyHeadOps(self._weights)

    def forward(self, inputs, vocab_size=None, *, taps=()):
        outputs = []
        for cache, tokens, parents, logits_indices, _ in inputs:
            states = np.array([self._run_token(cache, *pair) for pair in zip(tokens, parents, strict=True)], "f4")
            scores = ToyLinear(self._weights["lm_head.weight"][:vocab_size])(states[list(logits_indices), -1])
            outputs.append(ForwardOutput(HostLogits(scores, KERNELS), states[:, list(taps)] if taps else None))
        return outputs

    def _run_token(self, cache, token, parent):
        """Add a slot, and return the input of each layer and then the output of the last norm."""
        path, num_heads = [*(cache[parent] if parent >= 0 else []), []], self._config["num_attention_heads"]
        head_size, states = self.hidden_size // num_heads, [self._weights["model.embed_tokens.weight"][token]]
        for layer in range(self.num_layers):

            def project(name, vector, layer=layer):
                return self._weights[f"model.layers.{layer}.{name}_proj.weight"] @ vector

            normed = self._norm(f"layers.{layer}.input_layernorm", states[-1])
            query, key, value = (project(f"self_attn.{name}", normed).reshape(-1, head_size) for name in "qkv")
            path[-1].append(np.repeat([rotated(key, len(path) - 1), value], num_heads // len(key), axis=1))
            keys, values = np.stack([slot[layer] for slot in path], axis=1)
            shares = np.exp(np.einsum("hd,phd->ph", rotated(query, len(path) - 1), keys) / head_size**0.5)
            hidden = states[-1] + project(
                "self_attn.o", np.einsum("ph,phd->hd", shares / shares.sum(0), values).ravel()
            )
            normed = self._norm(f"layers.{layer}.post_attention_layernorm", hidden)
            gated = ToyHeadOps.silu(project("mlp.gate", normed)) * project("mlp.up", normed)
            states.append(hidden + project("mlp.down", gated))
        cache.append(path)
        return [*states[:-1], self._norm("norm", states[-1])]

    def _norm(self, name, vector):
        scale = np.sqrt(np.mean(vector**2) + self._config["rms_norm_eps"])
        return self._weights[f"model.{name}.weight"] * vector / scale


def rotated(heads, position):
    first, second = np.split(heads, 2, axis=1)
    turned = (first + 1j * second) * np.exp(1j * position * 1e4 ** -(np.arange(first.shape[1]) / first.shape[1]))
    return np.concatenate([turned.real, turned.imag], axis=1)


class ToyLinear:
    def __init__(self, matrix, bias=0):
        self._matrix, self._bias, self.num_outputs = matrix, bias, len(matrix)

    def __call__(self, rows, panels=None, scale=1, cap=0):
        outputs = np.array([self._matrix @ row + self._bias for row in rows], "f4").reshape(-1, self.num_outputs)
        return outputs if panels is None else outputs[:, np.isin(np.arange(self.num_outputs) // 32, panels)]

    def look_up(self, indices):
        return self._matrix[list(indices)]


class ToyHeadOps:
    """The operations that Medusa needs. A head with layers of its own also needs `norm` and `layers`."""

    weight_bytes, target_spec = 0, None
    join, to_host = staticmethod(np.concatenate), staticmethod(np.asarray)

    def __init__(self, weights):
        self.embedding = ToyLinear(weights["model.embed_tokens.weight"])
        self.output_layer = ToyLinear(weights["lm_head.weight"])

    def linear(self, weight, bias=None, *, is_output=False):
        return ToyLinear(weight.read_floats(), 0 if bias is None else bias.read_floats())

    @staticmethod
    def silu(rows):
        return rows / (1 + np.exp(-rows))

    def logits(self, scores, token_ids):
        rows = np.full((len(scores), self.output_layer.num_outputs), -np.inf, "f4")
        rows[:, slice(None) if token_ids is None else token_ids] = scores
        return HostLogits(rows, KERNELS)


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(sys.modules, "toy_backend", sys.modules[__name__])
    monkeypatch.setitem(BACKENDS, "toy", "toy_backend:ToyLoader")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("llama"), dtype="F32")


@pytest.fixture(scope="module")
def expected(llama):
    return Engine(llama, "none", backend="native").generate("hello", PARAMS).token_ids


@pytest.fixture
def medusa(tmp_path):
    width, output = CONFIG["hidden_size"], random_tensors(CONFIG)["lm_head.weight"]
    head = {"0.linear.weight": np.eye(width), "0.linear.bias": np.zeros(width), "1.weight": output}
    (tmp_path / "config.json").write_text('{"medusa_num_heads": 2, "medusa_num_layers": 1}')
    tensors = {f"{depth}.{name}": values for depth in range(2) for name, values in head.items()}
    write_safetensors(tmp_path / "medusa_lm_head.safetensors", tensors, "F32")
    return tmp_path


def test_it_loads_by_name_and_gives_the_native_text(llama, expected):
    with Engine(llama, "none", backend="toy") as engine:
        assert type(core_of(engine).target.backend) is ToyBackend
        assert engine.generate("hello", PARAMS).token_ids == expected


def test_it_runs_a_draft_model_and_a_head_in_one_tree(llama, expected, folders, medusa):
    engine = Engine(llama, [folders["good"], medusa], backend="toy", tree="dynamic:24")
    assert [type(backend) for backend in core_of(engine).models.backends] == [ToyBackend] * 2
    done = engine.generate("hello", PARAMS)
    assert done.token_ids == expected and done.stats.target_calls < 20
    assert {source for round_ in done.trace for source in round_.sources} >= {"model", "medusa"}


def test_it_drafts_for_another_back_end(llama, expected):
    done = Engine(llama, llama, backend="native", draft_backend="toy", tree="chain:4").generate("hello", PARAMS)
    assert done.token_ids == expected and done.stats.accepted_tokens == done.stats.drafted_tokens > 0


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"draft": "self"}, "only the native and gpu back ends"),
        ({"draft": "layers:1"}, "only the native and gpu back ends"),
        ({"weights": "q8"}, "weights q8 needs the native or the gpu back end"),
        ({"cache_dir": "cache"}, "cache_dir needs the native or the gpu back end"),
        ({"dtype": "float16"}, "backend toy was asked for, but dtype needs"),
    ],
)
def test_what_it_cannot_do_is_refused_before_any_weights_are_read(llama, monkeypatch, options, cause):
    monkeypatch.delattr(ToyLoader, "load")
    with pytest.raises(SpecraceError, match=cause):
        Engine(llama, backend="toy", **options)
