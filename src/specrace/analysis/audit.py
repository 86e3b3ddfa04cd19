"""Checks that an engine is lossless, without taking its word for anything.

The engine writes some texts. The target then replays them as prompts, with no drafter, tree or rule involved, which
gives each token's true probability for the goodness-of-fit test. Where the rule promises a seed's text, plain decoding
also writes the texts again. A *fork* is the first token at which the two texts diverge.

A back end whose logits vary with the shape of a call may give a close race to the other token. There, a token is a
fault only if no change of the logits within that back end's rounding would make it win.
"""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from specrace.analysis.replay import Step, check_replayable, replay
from specrace.backends.base import Backend
from specrace.config import EngineConfig
from specrace.engine.api import Engine, core_of, engine_over, make_requests
from specrace.engine.core import EngineCore
from specrace.engine.prompts import Prompt
from specrace.errors import SpecraceError
from specrace.outputs import Completion
from specrace.sampling.params import SamplingParams, with_defaults
from specrace.sampling.state import SamplingState
from specrace.speculation.rules.rule import Weights
from specrace.speculation.speculative_config import LoadedModels
from specrace.utils.checks import check_float, check_int, invalid_value
from specrace.utils.extras import require_extra

FALSE_ALARM_RATES = 1e-12, 0.5
_DEFAULT_MAX_TOKENS = 128
POWER = 0.9
_TAILS = np.array([0.0005, 0.003, 0.01, 0.03, 0.1, 0.2, 0.35])
_CUTS = np.array([*_TAILS, 0.5, *(1 - _TAILS[::-1])])


@dataclass(frozen=True, kw_only=True)
class Fault:
    """A token that should not be there. The last two fields are set only at a fork."""

    prompt_index: int
    seed: int
    position: int  # Positions count from the start of the output.
    token_id: int
    plain_token_id: int | None = None
    margin: float | None = None  # Plain decoding's token leads the race by this many logits.


@dataclass(frozen=True)
class Fit:
    """The result of one test.

    A fault that took `detectable_share` of the tokens from the rival would fail it with 90% probability. That is None
    if no share would.
    """

    rival: str
    p_value: float
    detectable_share: float | None


@dataclass(frozen=True, kw_only=True)
class AuditResult:
    """The verdict of `audit`, and the evidence for it."""

    passed: bool
    num_texts: int
    num_tokens: int
    num_accepted: int  # How many of the tokens were accepted guesses.
    forks: list[Fault] | None  # Where texts diverge from plain decoding's, or None if the rule promises no text.
    rounding_forks: list[Fault] = field(default_factory=list)  # Rounding explains these, so they do not fail the audit.
    impossible_tokens: list[Fault]  # The target gives these a probability of zero.
    false_alarm_rate: float
    p_value: float | None  # That of all `fits` together. Greedy decoding has no distribution to fit, and gets None.
    fits: list[Fit]


class _Text(NamedTuple):
    prompt_index: int
    prompt: list[int]
    params: SamplingParams
    completion: Completion

    @property
    def output(self) -> list[int]:
        return self.completion.token_ids

    def fault(self, position: int) -> Fault:
        seed, token = self.completion.seed, self.output[position]
        return Fault(prompt_index=self.prompt_index, seed=seed, position=position, token_id=token)

    def fork(self, position: int, step: Step, winner: int) -> Fault:
        return replace(self.fault(position), plain_token_id=winner, margin=_margin(step, winner, self.output[position]))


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
    """Check that the engine's speculation changes neither the target's text nor its distribution.

    Prompts are taken in rotation, each text with the next seed, until there are `num_tokens` tokens. A sound engine
    fails with a probability of at most `false_alarm_rate`. `progress` is called with the length of each text that has
    been checked. Nothing else may use the engine meanwhile, because the audit calls its models directly.
    """
    require_extra("audit", "scipy")
    num_tokens = check_int("num_tokens", num_tokens, 2)
    false_alarm_rate = check_float("false_alarm_rate", false_alarm_rate, *FALSE_ALARM_RATES)
    if not isinstance(engine, Engine):
        raise invalid_value("engine", engine, "an Engine")
    if not isinstance(params, SamplingParams | None):
        raise invalid_value("params", params, "a SamplingParams")
    core, params = core_of(engine), params or SamplingParams()
    check_replayable(params, "audit")
    encoded = [request.tokens for request in make_requests(core, prompts, params, chat_template_kwargs)]
    if not encoded:
        raise SpecraceError("there are no prompts; give at least one")
    params = with_defaults(params, core.target.generation_config)
    if params.max_tokens == 1:
        raise SpecraceError("max_tokens is 1, and a text's first token is never guessed; allow more")
    if not core.models.has_drafter:
        raise SpecraceError("with draft none there is no speculation to audit; use a drafter")

    checker, texts, count = _Checker(core, params), list[_Text](), 0
    # The count is fixed in advance. A sample size that depended on the tokens would spoil the false-alarm rate.
    while count < num_tokens:
        index, limit = len(texts) % len(encoded), min(params.max_tokens or _DEFAULT_MAX_TOKENS, num_tokens - count)
        own = replace(params, seed=((params.seed or 0) + len(texts)) % 2**64, max_tokens=limit, trace=True)
        texts.append(text := _Text(index, encoded[index], own, engine.generate(encoded[index], own)))
        checker.check(text)
        count += len(text.output)
        if progress is not None:
            progress(len(text.output))
    if not any(text.completion.stats.drafted_tokens for text in texts):
        raise SpecraceError("nothing was guessed, so there was no speculation to audit; use more tokens or guesses")

    forks, rounding_forks = _forks(core, texts, checker.losers) if checker.expects_same_text else (None, [])
    fits = [test.result(false_alarm_rate / len(checker.tests)) for test in checker.tests]
    p_value = min(1.0, len(fits) * min(fit.p_value for fit in fits)) if fits else None
    return AuditResult(
        passed=not forks and not checker.impossible and (p_value is None or p_value > false_alarm_rate),
        num_texts=len(texts),
        num_tokens=count,
        num_accepted=sum(text.completion.stats.accepted_tokens for text in texts),
        forks=forks,
        rounding_forks=rounding_forks,
        impossible_tokens=checker.impossible,
        false_alarm_rate=false_alarm_rate,
        p_value=p_value,
        fits=fits,
    )


class _Checker:
    """Replays texts. The first test looks for an excess of the likeliest token, and each other for a draft's tokens."""

    def __init__(self, core: EngineCore, params: SamplingParams) -> None:
        self._target, models = core.target.backend, core.models.draft_models
        self._replay = partial(replay, vocab_size=self._target.vocab_size, rules=core.target.logit_rules)
        self._drafts: dict[str, Callable[[_Text], Iterator[Weights | None]]] = {}
        for number, model in enumerate(models, 1):
            name = "the draft's distribution" if len(models) == 1 else f"the distribution of draft model {number}"
            self._drafts[name] = partial(self._model_distributions, model)
        # A guess may decide a test's order of the tokens only if the token does not depend on it. It does under races,
        # through the noise, and where the guess was sampled, as a head's is, since a rule then favours it.
        if not core.verifier.is_drafter_invariant and not models and not core.models.heads:
            self._drafts["the first guess"] = self._first_guesses
        random, rivals = np.random.default_rng((params.seed or 0) % 2**64), ["the likeliest token", *self._drafts]
        self.tests = [GoodnessOfFitTest(rival, random) for rival in rivals] if params.temperature else []
        self.impossible: list[Fault] = []
        self.expects_same_text = core.verifier.is_drafter_invariant or params.temperature == 0
        self.losers: dict[int, Fault] = {}  # By seed, this is a text's first token that loses by more than rounding.

    def check(self, text: _Text) -> None:
        vocab_size, tolerance = self._target.vocab_size, self._target.logit_tolerance
        steps = self._replay(self._target, text.prompt, text.output[:-1], text.params)
        distributions = [along(text) for along in self._drafts.values()] if self.tests else []
        for position, (token, step) in enumerate(zip(text.output, steps, strict=True)):
            target, drafts = step.probabilities(vocab_size), [next(along, None) for along in distributions]
            winner = step.logits.race(step.row, step.state) if tolerance and self.expects_same_text else token
            if winner != token and not _could_win(step, token, winner, tolerance):
                self.losers.setdefault(text.completion.seed, text.fork(position, step, winner))
            if target[token] == 0:
                if step.logits.probabilities(step.row, _favouring(step, {token: tolerance}))[token]:
                    continue  # Rounding moved the edge of a truncation, and the tests have no place for this token.
                self.impossible.append(text.fault(position))
            if self.tests:
                self.tests[0].add(token, target, self._point_mass(int(target.argmax())), -target)
            for test, draft in zip(self.tests[1:], drafts, strict=True):
                rival = target if draft is None else draft
                test.add(token, target, rival, -rival / np.maximum(target, 1e-100))

    def _model_distributions(self, model: Backend, text: _Text) -> Iterator[Weights]:
        """Yield a draft model's distribution at each position, as far as its context reaches."""
        if (room := model.max_positions - len(text.prompt)) >= 0:
            for step in self._replay(model, text.prompt, text.output[:-1][:room], text.params):
                yield step.probabilities(self._target.vocab_size)

    def _first_guesses(self, text: _Text) -> Iterator[Weights | None]:
        """Yield a point mass on the first guess at each position, or None where nothing was guessed."""
        yield None  # The first token comes from the prefill.
        for traced in text.completion.trace or []:
            node = 0
            for token in traced.output:
                children = {traced.tokens[n]: n for n, parent in enumerate(traced.parents) if n and parent == node}
                yield self._point_mass(next(iter(children))) if children else None
                node = children.get(token, node)

    def _point_mass(self, token: int) -> Weights:
        return np.eye(1, self._target.vocab_size, token).ravel()


def _forks(core: EngineCore, texts: Sequence[_Text], losers: Mapping[int, Fault]) -> tuple[list[Fault], list[Fault]]:
    """Write the texts again plainly. Return the forks that are faults, and those that rounding explains."""
    plain_params = [replace(text.params, prediction=None, trace=False) for text in texts]
    with closing(EngineCore(LoadedModels(core.target), EngineConfig())) as plain_core:
        plain_texts = engine_over(plain_core).generate_many([text.prompt for text in texts], plain_params)
    target, forks, rounding_forks = core.target.backend, list[Fault](), list[Fault]()
    for text, again in zip(texts, plain_texts, strict=True):
        for position, (token, plain) in enumerate(zip(text.output, again.token_ids, strict=False)):
            if token != plain:
                before, rules = text.output[:position], core.target.logit_rules
                *_, step = replay(target, text.prompt, before, text.params, target.vocab_size, rules=rules)
                is_close = all(
                    _could_win(step, *order, target.logit_tolerance) for order in [(token, plain), (plain, token)]
                )
                (rounding_forks if is_close else forks).append(text.fork(position, step, plain))
                break
        else:
            if len(text.output) != len(again.token_ids):  # One of them stopped where the other went on.
                forks.append(text.fault(position))
    # After a fork, plain decoding's text proves nothing, but the replay has still checked each token.
    faulty_seeds = {fork.seed for fork in forks}
    return forks + [fault for seed, fault in losers.items() if seed not in faulty_seeds], rounding_forks


def _could_win(step: Step, token: int, rival: int, tolerance: float) -> bool:
    return step.logits.race(step.row, _favouring(step, {token: tolerance / 2, rival: -tolerance / 2})) == token


def _favouring(step: Step, shifts: Mapping[int, float]) -> SamplingState:
    """Return the step's state with some tokens' logits shifted, each by a share of the row's largest logit."""
    logits, settings = step.logits.row(step.row), copy.copy(step.state.settings)
    largest = float(np.abs(logits[np.isfinite(logits)]).max())
    biases = dict(zip(settings.biased_tokens.tolist(), settings.biases.tolist(), strict=True))
    biases |= {token: biases.get(token, 0.0) + share * largest for token, share in shifts.items()}
    settings.biased_tokens, settings.biases = np.array(list(biases), np.intp), np.array([*biases.values()], np.float32)
    return step.state._replace(settings=settings)


def _margin(step: Step, winner: int, loser: int) -> float:
    """Return the winner's lead in logits. Chances are a softmax of the race's scores, so their log-ratio gives it."""
    ranking = step.logits.gumbel_top_k(step.row, step.state, len(step.logits.row(step.row)), inverse_temperature=1)
    chances = dict(zip(*ranking, strict=True))
    with np.errstate(all="ignore"):
        return float(np.log(chances.get(winner, 0)) - np.log(chances.get(loser, 0))) / step.state.settings.scale


class GoodnessOfFitTest:
    """A goodness-of-fit test for tokens that each come from a distribution of their own.

    Lay a position's tokens along [0, 1] in some order, each as wide as its true probability, and pick a uniform point
    within the token that was emitted. If sampling is exact, those points are independent and uniform, whatever the
    model and the order. So the number of points below any cut is binomial, and the false-alarm rate needs no
    approximation.

    A fault shows best in an order that puts the tokens it favours at one end. So each test is made for one fault, which
    is that some share of the tokens come from a *rival* distribution, and orders the tokens to show it.
    """

    def __init__(self, rival: str, random: np.random.Generator) -> None:
        self._rival = rival
        self._random = random
        self._num_tokens = 0
        self._below = np.zeros(len(_CUTS), int)
        self._rival_below = np.zeros(len(_CUTS))  # The expected counts if the rival gave every token.

    def add(self, token: int, target: Weights, rival: Weights, keys: Weights) -> None:
        """Count a token. Tokens lie in ascending `keys`, which must not depend on `token` or on its noise."""
        possible = np.flatnonzero(target)
        order = possible[np.argsort(keys[possible])]
        edges = np.append(0, np.cumsum(target[order]))
        # A token that cannot occur fails the audit by itself. Here it lies at the very start.
        point = edges[np.argmax(order == token)] + self._random.random() * target[token]
        self._num_tokens += 1
        self._below += point < _CUTS
        self._rival_below += np.interp(_CUTS, edges, np.append(0, np.cumsum(rival[order])) + 1 - rival[order].sum())

    def result(self, false_alarm_rate: float) -> Fit:
        from scipy import stats  # SciPy is optional, and `specrace.audit` must be importable without it.

        count, num_tests = self._num_tokens, 2 * len(_CUTS)
        tails = stats.binom.cdf(self._below, count, _CUTS), stats.binom.sf(self._below - 1, count, _CUTS)

        # Find the power of the best single cut, which the whole test can only exceed.
        most_allowed = stats.binom.isf(false_alarm_rate / num_tests, count, _CUTS)
        shares = np.geomspace(1e-4, 1, 200)[:, None]
        rates = np.clip(_CUTS + shares * (self._rival_below / count - _CUTS), 0, 1)
        detectable = shares[stats.binom.sf(most_allowed, count, rates).max(axis=1) >= POWER, 0]
        p_value = min(1.0, float(np.min(tails)) * num_tests)
        return Fit(self._rival, p_value, float(detectable[0]) if len(detectable) else None)
