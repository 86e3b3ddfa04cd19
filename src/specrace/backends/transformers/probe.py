"""Finds the fastest way to run a model that still gives the right logits.

transformers has hundreds of architectures, and one that mishandles a tree or a rollback raises no error. So each runner
gets a trial on a few tokens, in which it must agree with the model's own forward pass over the plain text.
"""

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from specrace.backends.base import Cache, DraftSupport, ForwardInput, ModelRunner
from specrace.backends.transformers.chains import ChainRunner
from specrace.backends.transformers.compiled import CompiledTreeRunner
from specrace.backends.transformers.internals import has_own_attention_code
from specrace.backends.transformers.memory import is_out_of_memory, reporting_out_of_memory
from specrace.backends.transformers.trees import CHUNKED, SLIDING, TreeRunner, long_rope_runner
from specrace.backends.transformers.wrapped_model import WrappedModel
from specrace.errors import NonFiniteLogitsError, SpecraceError, first_line

_log = logging.getLogger("specrace")
_TEXT_LENGTH = 7
# A script runs a text, among some wrong tokens, and yields the logits that follow text[2] to text[6].
_Script = Callable[[ModelRunner, list[int], list[int]], Iterator[Tensor]]


class RunnerChoice(NamedTuple):
    runner: ModelRunner
    draft_support: DraftSupport
    why_no_trees: str = ""  # Why the model takes no trees.


@reporting_out_of_memory("use a smaller model, or --device-map auto")
def choose_runner(model: WrappedModel, name: str, *, compile: bool) -> RunnerChoice:
    """Try the runners, the fastest first. Each fallback is logged with its cause, as a warning if a trial failed."""
    tokens = [(37 * index + 11) % model.vocab_size for index in range(2 * _TEXT_LENGTH)]
    text, wrong = tokens[:_TEXT_LENGTH], tokens[_TEXT_LENGTH:]
    try:
        expected = _plain_logits(model, text)
    except Exception as error:
        cause = cause_of_fallback(error)
        raise SpecraceError(f"{name} cannot run on token ids alone ({cause}); use a text model") from error
    if not (expected < torch.inf).all():
        raise NonFiniteLogitsError

    def trial(make_runner: Callable[[], ModelRunner], script: _Script) -> ModelRunner | str:
        """Return the runner if it gives the right logits, or else the cause of its failure."""
        try:
            runner = make_runner()
            logits = torch.cat(list(script(runner, text, wrong)))
        except Exception as error:  # A model may fail in any way.
            return cause_of_fallback(error)
        is_right = _relative_error(logits, expected) <= min(20 * model.logit_tolerance, 0.2)
        return runner if is_right else "its logits came out wrong in a trial"

    known_reason, start = _why_no_trees(model, text), model.long_rope_start
    if compile:
        compiled = known_reason or (start and "it uses LongRoPE") or trial(lambda: CompiledTreeRunner(model), _tree)
        if not isinstance(compiled, str):
            return RunnerChoice(compiled, "trees")
        _log.warning("Running %s without compiling it: %s", name, compiled)

    trees = known_reason or trial(lambda: long_rope_runner(model, start) if start else TreeRunner(model), _tree)
    if not isinstance(trees, str):
        return RunnerChoice(trees, "trees")
    _log.log(logging.INFO if known_reason else logging.WARNING, "Running %s without draft trees: %s", name, trees)

    if not isinstance(chains := trial(lambda: ChainRunner(model, "rollback"), _chain), str):
        return RunnerChoice(chains, "chains", trees)
    reason = f"its state cannot be rolled back ({chains})"  # Whoever asks for a drafter is warned of this.

    if not isinstance(steps := trial(lambda: ChainRunner(model, "steps"), _steps), str):
        return RunnerChoice(steps, "none", reason)
    _log.warning("Running %s without a cache, so it computes the whole text for each token: %s", name, steps)
    return RunnerChoice(ChainRunner(model, "none"), "none", reason)


def cause_of_fallback(error: Exception) -> str:
    """Describe an error in a line, and log its traceback for debugging.

    A lack of memory is raised again. It says nothing about the model, and must not leave it slow for good.
    """
    if is_out_of_memory(error):
        raise error
    _log.debug("A trial of the model failed", exc_info=error)
    error = getattr(error, "inner_exception", error)  # torch.compile's own first line only names its back end.
    line = re.sub(r"(?<!\w)/(?:[^\s/]+/)+", "", first_line(error))  # A server's clients see this, so folders go.
    return f"{type(error).__name__}: {line}" if str(error).strip() else type(error).__name__


def _why_no_trees(model: WrappedModel, text: list[int]) -> str | None:
    """Return any reason against trees that their trial might miss."""
    if others := sorted(set(model.layer_types) - {"full_attention", "dummy", SLIDING, CHUNKED}):
        return f"its {others[0]} layers ignore a tree's mask"
    if "position_ids" not in model.argument_names or getattr(model.config, "alibi", False):
        return "it takes no positions"
    if has_own_attention_code(model.module):
        return "it has attention code of its own"
    try:
        if SLIDING in model.windows and not _applies_its_window(model, text):
            return "its config has a sliding window that its masks do not apply"
    except Exception as error:  # For one, a config whose windows vary by layer refuses to name a single one.
        return cause_of_fallback(error)
    return None


def _applies_its_window(model: WrappedModel, text: list[int]) -> bool:
    """Return whether the logits change when the config's window is narrowed for one call.

    Some configs carry a window over from another architecture, and the trials are too short to reach its edge.
    """
    with model.inference_mode(), model.tree_attention():
        usual, window = _plain_logits(model, text), model.config.sliding_window
        model.config.sliding_window = 2 if window != 2 else len(text)
        try:
            return _relative_error(_plain_logits(model, text), usual) > model.logit_tolerance
        finally:
            model.config.sliding_window = window


def _plain_logits(model: WrappedModel, text: list[int]) -> Tensor:
    """Return the logits that follow text[2] and each later token, from one call without a cache."""
    runner = ChainRunner(model, "none")
    return _append(runner, runner.new_cache(), text, range(2, len(text)))


def _relative_error(logits: Tensor, expected: Tensor) -> float:
    """Return the size of the errors, over the spread of the logits. A mishandled tree brings it near 1."""
    allowed = expected.isfinite().all(dim=0)  # Some models ban tokens.
    logits, expected = logits[:, allowed].float(), expected[:, allowed].float()
    return float(((logits - expected).std(dim=1) / expected.std(dim=1)).nan_to_num(1).mean())


def _append(runner: ModelRunner, cache: Cache, tokens: list[int], logits_indices: Sequence[int] = (0,)) -> Tensor:
    """Run a chain of tokens that follows the cache's last slot, and return its logits."""
    parents = range(len(cache) - 1, len(cache) - 1 + len(tokens))
    logits: Tensor = runner.forward([ForwardInput(cache, tokens, parents, logits_indices)])[0].logits
    return logits


def _tree(runner: ModelRunner, text: list[int], wrong: list[int]) -> Iterator[Tensor]:
    """The text's next tokens lie behind wrong branches, and behind another sequence."""
    yield _append(runner, cache := runner.new_cache(), text[:3], [2])
    other = ForwardInput(runner.new_cache(), wrong[:3], [-1, 0, 1], [])
    tree = ForwardInput(cache, [text[3], *wrong[3:6], text[4], wrong[6], text[5]], [2, 3, 4, 5, 3, 7, 7], [0, 4, 6])
    yield runner.forward([other, tree])[1].logits
    cache.keep(9)
    yield _append(runner, cache, text[6:])


def _chain(runner: ModelRunner, text: list[int], wrong: list[int]) -> Iterator[Tensor]:
    """Wrong guesses are rolled back: first the end of a call, and then two whole calls."""
    yield _append(runner, cache := runner.new_cache(), text[:3], [2])
    cache.keep(2)
    yield _append(runner, cache, [*text[3:5], *wrong[:3]], range(5))[:2]
    cache.keep(4)
    yield _append(runner, cache, text[5:6])
    for token in wrong[5:]:
        _append(runner, cache, [token])
    cache.keep(5)
    yield _append(runner, cache, text[6:])


def _steps(runner: ModelRunner, text: list[int], wrong: list[int]) -> Iterator[Tensor]:
    """A prompt is followed by single tokens, as in `generate`."""
    yield _append(runner, cache := runner.new_cache(), text[:3], [2])
    yield from (_append(runner, cache, [token]) for token in text[3:])
