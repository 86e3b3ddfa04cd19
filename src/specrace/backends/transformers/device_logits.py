"""Sampling from logits that stay on a torch device, with the results of `HostLogits` up to rounding.

The host must wait for the device whenever it reads from it, so each method gathers its few numbers in one tensor and
reads that once. Nothing branches on a tensor's value: a row that is not finite shows in the numbers that come back.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from specrace.backends.base import Logits
from specrace.backends.transformers.memory import reporting_out_of_memory, upload
from specrace.errors import NonFiniteLogitsError
from specrace.sampling.host_logits import truncated
from specrace.sampling.state import SamplingSettings, SamplingState
from specrace.utils.isa import chosen_isa, sampler_kernels

_Function = TypeVar("_Function", bound=Callable[..., Any])
_POSITIONS_AT_ONCE = 8  # Uncompiled, noise takes some 160 kernel launches for any number of positions.
# A compiled pass serves a range of sizes, and Inductor ends some ranges at 2**15. Real vocabularies lie on both sides.
_WARM_UP_VOCAB_SIZES = (150_000, 32_000)
_WORD = 2**32 - 1
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))


def _on_device(method: _Function) -> _Function:
    """Mark a method that makes tensors. They must all be made in one mode, or the passes would be compiled again."""
    return reporting_out_of_memory()(torch.inference_mode()(method))


class DeviceSampler:
    """Holds what all of a model's logits share: the passes over a vocabulary, compiled if asked, and constants.

    The passes are compiled without CUDA graphs. Each fuses into a kernel or two anyway, and a replay would overwrite
    earlier results that are still in use, such as the noise. They are compiled at once, so that no reply waits for it,
    and for vocabularies of all usual sizes, because a draft's logits are later cut or translated to its target's.
    """

    def __init__(self, device: torch.device, *, compile: bool) -> None:
        self.device = device
        self.truncated = _compiled_if(compile, _truncated)
        self.scaled = _compiled_if(compile, _scaled)
        self.ranking = _compiled_if(compile, _ranking)
        self._noise = DeviceNoise(device, compile=compile)
        # Settings go in as tensors, so that a new value is not a new program.
        self.constants = functools.lru_cache(256)(lambda *values: self.upload(np.array(values, np.float32)))
        self._sources: tuple[NDArray[np.intp], Tensor] | None = None
        if compile:
            for vocab_size in _WARM_UP_VOCAB_SIZES:
                self._warm_up(vocab_size)

    @_on_device
    def _warm_up(self, vocab_size: int) -> None:
        logits, constants = torch.zeros(vocab_size, device=self.device), self.constants(1.0, 1.0, 1.0, 0.0)
        self.ranking(self.scaled(self.truncated(logits, constants), constants), self.constants(1.0))
        for num_positions in (1, _POSITIONS_AT_ONCE):
            self._noise.gumbel(0, range(num_positions), vocab_size)

    @_on_device
    def logits(self, rows: Tensor) -> Logits:
        """Return `Logits` for a tensor of [row, token]. It is copied, so it may be the output of a CUDA graph."""
        return DeviceLogits(rows.to(self.device, torch.float32, copy=True, memory_format=torch.contiguous_format), self)

    def upload(self, values: NDArray[Any]) -> Tensor:
        return upload(values, self.device)

    def upload_sources(self, sources: NDArray[np.intp]) -> Tensor:
        """Upload a table for `reindexed`. A draft uses the same one at every call, so the last stays on the device."""
        if self._sources is None or self._sources[0] is not sources:
            self._sources = sources, self.upload(sources)
        return self._sources[1]

    def noise(self, state: SamplingState, num_tokens: int) -> Tensor:
        """Return the Gumbel noise for the state's position.

        It is kept in the request's `Noise`, which both models see, and which drops positions as they pass.
        """
        noise, position = state.noise, state.position
        row: Tensor | None = noise.cached_rows(position).get(self.device)
        if row is None or len(row) < num_tokens:
            # A stream other than the request's own serves a single node.
            positions = range(position, position + (_POSITIONS_AT_ONCE if noise is state.settings.noise else 1))
            rows = self._noise.gumbel(noise.key, positions, num_tokens)
            for at, gumbels in zip(positions, rows, strict=True):
                noise.cached_rows(at)[self.device] = gumbels
            row = rows[0]
        return row[:num_tokens]


class _TopK(NamedTuple):
    """The best few of a row of scores, copied to the host."""

    tokens: list[int]
    scores: list[float]
    best: float
    total: float  # The total sums exp(inverse_temperature * (score - best)) over the whole row.

    def chances(self, inverse_temperature: float) -> list[float]:
        return [math.exp(inverse_temperature * (score - self.best)) / self.total for score in self.scores]


class DeviceLogits:
    """The `Logits` of the back-end contract, over a float32 tensor of shape [row, token]."""

    def __init__(self, rows: Tensor, sampler: DeviceSampler) -> None:
        self.tensor = rows
        self._sampler = sampler
        self._num_tokens = rows.shape[1]
        self._on_host: dict[int, NDArray[np.float32]] = {}
        self._top_k: dict[int, NDArray[np.float32]] = {}  # Each count has the packed results of all rows.

    def row(self, row: int) -> NDArray[np.float32]:
        if row not in self._on_host:
            self._on_host[row] = _download(self.tensor[row])
        return self._on_host[row]

    def from_row(self, row: int) -> "DeviceLogits":
        return DeviceLogits(self.tensor[row:], self._sampler)

    @_on_device
    def reindexed(self, sources: NDArray[np.intp]) -> "DeviceLogits":
        padded = torch.nn.functional.pad(self.tensor, (0, 1), value=-math.inf)  # An index of -1 points here.
        return DeviceLogits(padded[:, self._sampler.upload_sources(sources)], self._sampler)

    @_on_device
    def race(self, row: int, state: SamplingState) -> int:
        best, winner = self._scores(row, state).max(0)  # Unlike topk, max promises the first of a tie.
        best_score, token = _download(torch.stack([best, winner.float()]))
        _require_finite(best_score)
        return int(token)

    @_on_device
    def gumbel_top_k(
        self, row: int, state: SamplingState, count: int, inverse_temperature: float = 0.0
    ) -> tuple[list[int], list[float]]:
        scores = self._scores(row, state)
        ranks, summary = self._sampler.ranking(scores, self._sampler.constants(inverse_temperature))
        top = _unpacked(_download(_packed(scores, ranks, summary, count)))
        return top.tokens, top.chances(inverse_temperature) if inverse_temperature > 0 else []

    @_on_device
    def probabilities(self, row: int, state: SamplingState) -> NDArray[np.float32]:
        if state.settings.greedy:
            result = np.zeros(self._num_tokens, np.float32)
            result[self.race(row, state)] = 1
            return result
        result = _download(self._processed(row, state).softmax(0))
        _require_finite(result.sum())
        return result

    @_on_device
    def logprobs(self, row: int, token: int, num_top: int) -> list[tuple[int, float]]:
        logits = self.tensor[row]
        ranks, summary = self._sampler.ranking(logits, self._sampler.constants(1.0))
        numbers = _download(torch.cat([logits[token, None], _packed(logits, ranks, summary, num_top)]))
        top = _unpacked(numbers[1:])
        log_total = top.best + math.log(top.total)
        pairs = zip([token, *top.tokens], [float(numbers[0]), *top.scores], strict=True)
        return [(token_id, logit - log_total) for token_id, logit in pairs]

    @_on_device
    def top_k(self, row: int, count: int) -> tuple[list[int], list[float]]:
        """The first call ranks all rows. That is not compiled, because the number of rows keeps changing."""
        if count not in self._top_k:
            ranks, summaries = _ranking(self.tensor, self._sampler.constants(1.0))
            self._top_k[count] = _download(_packed(self.tensor, ranks, summaries, count))
        top = _unpacked(self._top_k[count][row])
        return top.tokens, top.chances(1.0)

    def _scores(self, row: int, state: SamplingState) -> Tensor:
        logits = self._processed(row, state)
        return logits if state.settings.greedy else logits + self._sampler.noise(state, self._num_tokens)

    def _processed(self, row: int, state: SamplingState) -> Tensor:
        settings, sampler, logits = state.settings, self._sampler, self.tensor[row]
        if settings.adjusts_logits:
            logits = self._adjusted(logits, state)
        if (allowed := state.allowed(self._num_tokens)) is not None:
            logits = torch.where(sampler.upload(allowed), logits, -math.inf)
        if settings.greedy:
            return logits
        constants = sampler.constants(*_constants(settings, self._num_tokens))
        if settings.truncates and any(settings.rules.cutoffs):  # The rare truncations exist only on the host.
            on_host = _download(logits).copy()
            logits = sampler.upload(truncated(on_host, settings, sampler_kernels(chosen_isa())))
        elif settings.top_k or settings.top_p < 1:
            logits = sampler.truncated(logits, constants)
        return sampler.scaled(logits, constants)

    def _adjusted(self, logits: Tensor, state: SamplingState) -> Tensor:
        tokens, amounts = state.adjustments(self._num_tokens)
        where, (bias, divisor, deduction, growth) = self._sampler.upload(tokens), self._sampler.upload(amounts)
        values = logits[where] + bias
        values = torch.where(values > 0, values / divisor, values * divisor) - deduction
        if state.settings.rules.decay:
            values = torch.where(values.isfinite(), values + values.abs() * growth, values)
        return logits.index_copy(0, where, values)


def _constants(settings: SamplingSettings, num_tokens: int) -> tuple[float, float, float, float]:
    """Return the scale, top-k, top-p and log of min-p. One that is off has a value that removes nothing."""
    top_k = min(settings.top_k or num_tokens, num_tokens)
    top_p = max(settings.top_p, 1e-30) if settings.top_p < 1 else math.inf
    return settings.scale, top_k, top_p, math.log(settings.min_p) if settings.min_p else -math.inf


def _truncated(logits: Tensor, constants: Tensor) -> Tensor:
    """Apply top-k and then top-p. One sort serves both, and lets k be a tensor."""
    scale, top_k, top_p, _ = constants.unbind()
    descending, tokens = logits.sort(descending=True, stable=True)
    in_top_k = torch.arange(len(logits), device=logits.device) < top_k
    # The sum is in fixed point, because a GPU's running sum of floats loses the tail and varies from run to run.
    weights = (torch.exp((descending - descending[0]) * scale) * 2.0**40).long() * in_top_k
    running = weights.cumsum(0)
    kept = in_top_k & (running - weights < top_p * running[-1])
    # Adding -inf keeps a NaN in the row, so that it is noticed. Writing -inf would hide it.
    return logits + torch.empty_like(logits).scatter(0, tokens, torch.where(kept, 0.0, -math.inf))


def _scaled(logits: Tensor, constants: Tensor) -> Tensor:
    """Apply the temperature and min-p. Unless the largest logit is finite, the result holds a NaN."""
    scale, _, _, log_min_p = constants.unbind()
    scaled = (logits - logits.amax()) * scale
    return scaled.masked_fill(scaled < log_min_p, -math.inf)


def _ranking(scores: Tensor, inverse_temperature: Tensor) -> tuple[Tensor, Tensor]:
    """Return integers that rank the tokens by score and then by lowest id, and each row's `best` and `total`.

    topk breaks ties as it likes, and bfloat16 logits tie all the time. These integers never do.
    """
    magnitude = scores.view(torch.int32) & 0x7FFFFFFF  # The bits of floats of one sign sort as the floats do.
    ordered = torch.where(scores < 0, -magnitude, magnitude)
    ranks = ordered.long() * 2**32 - torch.arange(scores.shape[-1], device=scores.device)
    best = scores.amax(-1, keepdim=True)
    return ranks, torch.cat([best, torch.exp((scores - best) * inverse_temperature).sum(-1, keepdim=True)], -1)


def _packed(scores: Tensor, ranks: Tensor, summary: Tensor, count: int) -> Tensor:
    """Return all that `_TopK` needs in one tensor. A float32 holds any token id exactly, up to 16 million."""
    tokens = ranks.topk(min(count, scores.shape[-1])).indices
    return torch.cat([summary, tokens.float(), scores.gather(-1, tokens)], -1)


def _unpacked(numbers: NDArray[np.float32]) -> _TopK:
    _require_finite(numbers[0])
    tokens, scores = numbers[2:].reshape(2, -1)
    is_possible = scores > -np.inf
    return _TopK(tokens[is_possible].astype(int).tolist(), scores[is_possible].tolist(), *numbers[:2].tolist())


def _download(values: Tensor) -> NDArray[np.float32]:
    return values.cpu().numpy()


def _require_finite(value: float) -> None:
    if not math.isfinite(value):
        raise NonFiniteLogitsError


def _compiled_if(compile: bool, function: _Function) -> _Function:
    """Dynamo allows each function only a few programs. Isolation keeps models from using up each other's share."""
    options: dict[str, Any] = {"fullgraph": True, "dynamic": True, "isolate_recompiles": True}
    return cast(_Function, torch.compile(function, **options)) if compile else function


class DeviceNoise:
    """Makes a race's Gumbel noise on the device that holds the logits, as csrc/kernels/sampling.h does on the host.

    The random bits are the same; the floats differ by the rounding of the device's logarithm. Only int64 and float32
    are used, since MPS has no float64 and torch has little arithmetic for uint32.

    As a single graph, Threefry's 20 rounds take a minute to compile. So four rounds are compiled, and run five times.
    """

    def __init__(self, device: torch.device, *, compile: bool) -> None:
        self._device = device
        self._four_rounds = _compiled_if(compile, _four_rounds)
        self._gumbel_from_bits = _compiled_if(compile, gumbel_from_bits)

    def gumbel(self, key: int, positions: Sequence[int], num_tokens: int) -> Tensor:
        """Return the noise as [position, token]."""
        y = upload(np.array(positions, np.int64), self._device)[:, None].expand(-1, num_tokens)
        x = torch.arange(num_tokens, device=y.device).expand_as(y)
        return self._gumbel_from_bits(*self.threefry(key, x, y))

    def threefry(self, key: int, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Run Threefry-2x32 with 20 rounds (Salmon et al. 2011). Each word lies in an int64, so nothing overflows."""
        low, high = key & _WORD, key >> 32
        keys = [low, high, low ^ high ^ 0x1BD11BDA]
        schedule = [[*_ROTATIONS[(n - 1) % 2], keys[n % 3], keys[(n + 1) % 3] + n] for n in range(1, 6)]
        x, y = (x + low) & _WORD, (y + high) & _WORD
        for constants in upload(np.array(schedule, np.int64), self._device):
            x, y = self._four_rounds(x, y, constants)
        return x, y


def _four_rounds(x: Tensor, y: Tensor, constants: Tensor) -> tuple[Tensor, Tensor]:
    *rotations, x_key, y_key = constants.unbind()
    for rotation in rotations:
        x = x + y  # x is never rotated, so its carries can wait until the end.
        shifted = y << rotation
        y = ((shifted | shifted >> 32) ^ x) & _WORD
    return (x + x_key) & _WORD, (y + y_key) & _WORD


def gumbel_from_bits(x: Tensor, y: Tensor) -> Tensor:
    """Return Gumbel noise, which is minus the log of an exponential with rate 1.

    The top bit of x picks a half of the distribution, and 62 more bits give the distance to that half's end. So the
    small exponentials, which win races, are as finely spaced as floats near zero.
    """
    fraction = ((y >> 1).float() + 0.5) * 2**-31
    distance = ((x & 0x7FFFFFFF).float() + fraction) * 2**-32
    return -torch.log(-torch.where(x >= 2**31, torch.log(distance), torch.log1p(-distance)))
