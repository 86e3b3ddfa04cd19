"""Checking that an engine is lossless, without taking its word for anything.

The engine writes some texts. The target then reads them back as prompts, with no drafter, tree or rule involved, which
gives each token's true probability for the test in `fit`. Where the rule promises a seed's text, plain decoding writes
the texts again too.

A back end whose logits vary with the shape of a call may give a close race to the other token. There, a token is a
fault only if no change of the logits within that back end's rounding would make it win.
"""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from specrace.analysis.audit.goodness_of_fit import Fit, Lens
from specrace.analysis.replay import Step, check_replayable, replay
from specrace.config import EngineConfig
from specrace.engine.api import Engine, core_of, engine_over, make_requests
from specrace.engine.core import EngineCore
from specrace.engine.prompts import Prompt
from specrace.errors import SpecraceError
from specrace.outputs import Completion, TracedRound
from specrace.sampling.params import SamplingParams, with_defaults
from specrace.sampling.state import SamplingState
from specrace.speculation.rules.rule import Weights
from specrace.speculation.speculative_config import LoadedModels
from specrace.utils.checks import check_float, check_int, invalid_value
from specrace.utils.extras import require_extra

FALSE_ALARM_RATES = 1e-12, 0.5
_DEFAULT_MAX_TOKENS = 128


@dataclass(frozen=True, kw_only=True)
class Fault:
    """A token that should not be there."""

    prompt_index: int
    seed: int
    position: int  # in the output
    token_id: int
    plain_token_id: int | None = None  # at a fork
    margin: float | None = None  # at a fork: the plain token's lead in the race, in logits


@dataclass(frozen=True, kw_only=True)
class AuditResult:
    passed: bool
    num_texts: int
    num_tokens: int
    num_accepted: int  # guesses
    forks: list[Fault] | None  # where texts part from plain decoding's; None if the rule does not promise the text
    rounding_forks: list[Fault] = field(default_factory=list)  # those that rounding explains, which do not fail it
    impossible_tokens: list[Fault]  # those of probability zero
    false_alarm_rate: float
    p_value: float | None  # of the fit; None when greedy, where there is no distribution to fit
    fits: list[Fit]


class _Text(NamedTuple):
    prompt_index: int
    prompt: list[int]
    params: SamplingParams
    done: Completion

    @property
    def output(self) -> list[int]:
        return self.done.token_ids

    def fault(self, position: int) -> Fault:
        seed, token = self.params.seed or 0, self.output[position]
        return Fault(prompt_index=self.prompt_index, seed=seed, position=position, token_id=token)


def audit(
    engine: Engine,
    prompts: Sequence[Prompt],
    params: SamplingParams | None = None,
    *,
    num_tokens: int = 2048,
    false_alarm_rate: float = 0.001,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    progress: Callable[[int], None] | None = None,
) -> AuditResult:
    """Prompts are taken in rotation, each text with the next seed, until there are `num_tokens` tokens.

    `progress` is called with the length of each text that has been checked.
    """
    require_extra("audit", "scipy")
    num_tokens = check_int("num_tokens", num_tokens, 2)
    false_alarm_rate = check_float("false_alarm_rate", false_alarm_rate, *FALSE_ALARM_RATES)
    if not isinstance(engine, Engine):
        raise invalid_value("engine", engine, "an Engine")
    if not isinstance(params, SamplingParams | None):
        raise invalid_value("params", params, "a SamplingParams")
    check_replayable(params or SamplingParams(), "audit")
    encoded = [request.tokens for request in make_requests(core_of(engine), prompts, params, chat_template_kwargs)]
    if not encoded:
        raise SpecraceError("there are no prompts; give at least one")
    params = with_defaults(params or SamplingParams(), core_of(engine).target.generation_config)
    if params.max_tokens == 1:
        raise SpecraceError("max_tokens is 1, and a text's first token is never guessed; allow more")
    if engine.draft == "none":
        raise SpecraceError("with draft none there is no speculation to audit; use a drafter")
    checker, texts, count = _Checker(engine, params), list[_Text](), 0
    # The count is fixed in advance, or a text's length could tell on its tokens and spoil the false-alarm rate.
    while count < num_tokens:
        index, limit = len(texts), min(params.max_tokens or _DEFAULT_MAX_TOKENS, num_tokens - count)
        own = replace(params, seed=((params.seed or 0) + index) % 2**64, max_tokens=limit, trace=True)
        which = index % len(encoded)
        done = engine.generate(encoded[which], own)
        texts.append(_Text(which, encoded[which], own, done))
        checker.read(texts[-1])
        count += len(done.token_ids)
        if progress is not None:
            progress(len(done.token_ids))
    if not any(text.done.stats.drafted_tokens for text in texts):
        raise SpecraceError(
            "nothing was guessed, so there was no speculation to audit; use a larger tree, or more tokens"
        )

    forks, rounding_forks = _forks(engine, texts, checker.losers) if checker.races else (None, [])
    fits = [lens.fit(false_alarm_rate / len(checker.lenses)) for lens in checker.lenses]
    p_value = min(1.0, len(fits) * min(fit.p_value for fit in fits)) if fits else None
    return AuditResult(
        passed=not forks and not checker.impossible and (p_value is None or p_value > false_alarm_rate),
        num_texts=len(texts),
        num_tokens=count,
        num_accepted=sum(text.done.stats.accepted_tokens for text in texts),
        forks=forks,
        rounding_forks=rounding_forks,
        impossible_tokens=checker.impossible,
        false_alarm_rate=false_alarm_rate,
        p_value=p_value,
        fits=fits,
    )


class _Checker:
    """One lens looks for too much of the likeliest token, and one for too much of what the drafter wanted."""

    def __init__(self, engine: Engine, params: SamplingParams) -> None:
        self._target, self._draft = (
            core_of(engine).target.backend,
            next(iter(core_of(engine).models.draft_models), None),
        )
        rivals = ["the likeliest token"]
        if self._draft is not None:
            rivals.append("the draft's distribution")
        elif not core_of(engine).verifier.keeps_text:  # a race's guesses know its noise, so they may not set the order
            rivals.append("the first guess")
        random = np.random.default_rng((params.seed or 0) % 2**64)
        self.lenses = [Lens(rival, random) for rival in rivals] if params.temperature else []
        self.impossible: list[Fault] = []
        self.races = core_of(engine).verifier.keeps_text or params.temperature == 0
        self.losers: dict[int, Fault] = {}  # by seed, a text's first token that loses by more than rounding

    def read(self, text: _Text) -> None:
        vocab_size = self._target.vocab_size
        steps = replay(self._target, text.prompt, text.output[:-1], text.params, vocab_size)
        wishes = self._wishes(text)
        for position, (token, step) in enumerate(zip(text.output, steps, strict=True)):
            target = step.probabilities(vocab_size)
            winner = step.logits.race(step.row, step.draw) if self._target.rounding and self.races else token
            if winner != token and not _could_win(step, token, winner, self._target.rounding):
                self.losers.setdefault(text.done.seed, _fork(text, position, step, winner))
            if target[token] == 0:
                if not step.logits.probabilities(step.row, _favouring(step, token, None, self._target.rounding))[token]:
                    self.impossible.append(text.fault(position))
                else:  # rounding moved the edge of a truncation, and the fit has no place for that
                    next(wishes, None)
                    continue
            for lens in self.lenses[:1]:
                lens.add(token, target, self._point_mass(int(target.argmax())), -target)
            for lens in self.lenses[1:]:
                wish = next(wishes, None)
                rival = target if wish is None else wish
                lens.add(token, target, rival, -rival / np.maximum(target, 1e-100))

    def _wishes(self, text: _Text) -> Iterator[Weights | None]:
        """The drafter's distribution at each position, as far as it has one."""
        vocab_size = self._target.vocab_size
        if self._draft is None:
            yield None  # the first token comes with the prompt
            for each in text.done.trace or []:
                yield from (None if guess is None else self._point_mass(guess) for guess in _first_guesses(each))
        elif (room := self._draft.max_positions - len(text.prompt)) >= 0:
            for step in replay(self._draft, text.prompt, text.output[:-1][:room], text.params, vocab_size):
                yield step.probabilities(vocab_size)

    def _point_mass(self, token: int) -> Weights:
        weights = np.zeros(self._target.vocab_size)
        weights[token] = 1
        return weights


def _first_guesses(traced: TracedRound) -> Iterator[int | None]:
    """For each token of the round's output."""
    node = 0
    for token in traced.output:
        children = {
            traced.tokens[child]: child for child, parent in enumerate(traced.parents) if child and parent == node
        }
        yield next(iter(children), None)
        node = children.get(token, node)


def _forks(engine: Engine, texts: Sequence[_Text], losers: Mapping[int, Fault]) -> tuple[list[Fault], list[Fault]]:
    """The faults, and the forks that rounding explains."""
    plain, target = (
        engine_over(EngineCore(LoadedModels(core_of(engine).target), EngineConfig())),
        core_of(engine).target.backend,
    )
    each_params = [replace(text.params, prediction=None, trace=False) for text in texts]
    forks, rounding_forks = list[Fault](), list[Fault]()
    for text, done in zip(texts, plain.generate_many([text.prompt for text in texts], each_params), strict=True):
        pairs = enumerate(zip(text.output, done.token_ids, strict=False))
        if (position := next((at for at, (ours, plains) in pairs if ours != plains), None)) is not None:
            *_, step = replay(target, text.prompt, text.output[:position], text.params, target.vocab_size)
            ours, plains = text.output[position], done.token_ids[position]
            is_close = _could_win(step, ours, plains, target.rounding) and _could_win(
                step, plains, ours, target.rounding
            )
            (rounding_forks if is_close else forks).append(_fork(text, position, step, plains))
        elif len(text.output) != len(done.token_ids):  # one of them stopped where the other went on
            forks.append(text.fault(min(len(text.output), len(done.token_ids)) - 1))
    # Past a fork, plain decoding has nothing to say, but the reading back does.
    faulty_seeds = {fork.seed for fork in forks}
    return forks + [fault for seed, fault in losers.items() if seed not in faulty_seeds], rounding_forks


def _fork(text: _Text, position: int, step: Step, winner: int) -> Fault:
    return replace(text.fault(position), plain_token_id=winner, margin=_lead(step, winner, text.output[position]))


def _could_win(step: Step, token: int, rival: int, rounding: float) -> bool:
    return step.logits.race(step.row, _favouring(step, token, rival, rounding)) == token


def _favouring(step: Step, token: int, rival: int | None, rounding: float) -> SamplingState:
    """The draw, with all that rounding could do for a token."""
    logits, sampling = step.logits.row(step.row), copy.copy(step.draw.settings)
    reach = rounding * float(np.abs(logits[np.isfinite(logits)]).max())
    biases = dict(zip(sampling.biased_tokens.tolist(), sampling.biases.tolist(), strict=True))
    for each, change in {token: reach}.items() if rival is None else {token: reach / 2, rival: -reach / 2}.items():
        biases[each] = biases.get(each, 0.0) + change
    sampling.biased_tokens, sampling.biases = np.array(list(biases), np.intp), np.array([*biases.values()], np.float32)
    return step.draw._replace(settings=sampling)


def _lead(step: Step, winner: int, loser: int) -> float:
    """A finisher's chance is the exponential of its score, so the scores' difference is the log of their ratio."""
    finishers = step.logits.gumbel_top_k(step.row, step.draw, len(step.logits.row(step.row)), inverse_temperature=1)
    chances = dict(zip(*finishers, strict=True))
    with np.errstate(all="ignore"):
        return float(np.log(chances.get(winner, 0)) - np.log(chances.get(loser, 0))) / step.draw.settings.scale
