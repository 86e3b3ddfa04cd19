"""Finding the fastest way to run a model that still gives the right logits.

transformers has hundreds of architectures, and one that misreads a tree or a rollback raises no error. So each way is
tried on a few tokens, and must agree with the model's own forward pass over the plain text.
"""

import logging
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from specrace.backends.base import Drafts, ForwardInput
from specrace.backends.transformers.chains import ChainReader
from specrace.backends.transformers.compiled import CompiledTreeReader
from specrace.backends.transformers.long_rope import LongRopeReader
from specrace.backends.transformers.memory import is_out_of_memory, reporting_out_of_memory
from specrace.backends.transformers.reader import Reader
from specrace.backends.transformers.trees import TreeReader, why_no_trees
from specrace.backends.transformers.wrapped import WrappedModel
from specrace.errors import NonFiniteLogitsError, SpecraceError, first_line

_log = logging.getLogger("specrace")
_TEXT_LENGTH = 7
_Exercise = Callable[[Reader, list[int], list[int]], Iterator[torch.Tensor]]


class Choice(NamedTuple):
    reader: Reader
    drafts: Drafts
    limitation: str  # why it can do no more


@reporting_out_of_memory("use a smaller model, or --device-map auto")
def choose_reader(model: WrappedModel, name: str, *, compile: bool) -> Choice:
    """Each step down to a slower way is logged with its cause: as a warning if a trial failed, and else as a notice."""
    tokens = [(37 * index + 11) % model.vocab_size for index in range(2 * _TEXT_LENGTH)]
    text, wrong = tokens[:_TEXT_LENGTH], tokens[_TEXT_LENGTH:]
    stateless = ChainReader(model, "none")
    try:
        (expected,) = stateless.read(
            [ForwardInput(stateless.new_cache(), text, range(-1, len(text) - 1), range(2, len(text)))]
        )
    except Exception as error:
        cause = cause_of_fallback(error)
        raise SpecraceError(f"{name} cannot run on token ids alone ({cause}); use a text model") from error
    if not (expected < torch.inf).all():
        raise NonFiniteLogitsError

    def trial(make_reader: Callable[[], Reader], exercise: _Exercise) -> Reader | str:
        """Return the reader if it gives the right logits, and else the cause of its failure."""
        try:
            reader = make_reader()
            logits = torch.cat(list(exercise(reader, text, wrong)))
        except Exception as error:  # a model may fail in any way
            return cause_of_fallback(error)
        return reader if _agree(logits, expected, model) else "its logits came out wrong in a trial"

    known_limitation, start = why_no_trees(model), model.long_rope_start
    if compile:
        compiled = known_limitation or (
            "it uses LongRoPE" if start else trial(lambda: CompiledTreeReader(model), _tree)
        )
        if not isinstance(compiled, str):
            return Choice(compiled, "trees", "")
        _log.warning("Running %s without compiling it: %s", name, compiled)

    trees = known_limitation or trial(lambda: LongRopeReader(model, start) if start else TreeReader(model), _tree)
    if not isinstance(trees, str):
        return Choice(trees, "trees", "")
    _log.log(logging.INFO if known_limitation else logging.WARNING, "Running %s without draft trees: %s", name, trees)

    chains = trial(lambda: ChainReader(model, "rollback"), _chain)
    if not isinstance(chains, str):
        return Choice(chains, "chains", trees)
    limitation = f"its state cannot be rolled back ({chains})"  # whoever asks for a drafter is warned of this

    steps = trial(lambda: ChainReader(model, "steps"), _steps)
    if not isinstance(steps, str):
        return Choice(steps, "none", limitation)
    _log.warning("Running %s without a cache, so it computes the whole text for each token: %s", name, steps)
    return Choice(stateless, "none", limitation)


def cause_of_fallback(error: Exception) -> str:
    """Describe an error in a line, and log its traceback for debugging.

    A lack of memory is raised again. It says nothing about the model, and must not leave it slow for good.
    """
    if is_out_of_memory(error):
        raise error
    _log.debug("A trial of the model failed", exc_info=error)
    error = getattr(error, "inner_exception", error)  # torch.compile's own first line only names its back end
    return f"{type(error).__name__}: {first_line(error)}" if str(error).strip() else type(error).__name__


def _agree(logits: torch.Tensor, expected: torch.Tensor, model: WrappedModel) -> bool:
    """Whether the errors are small beside the spread of the logits. A misread tree makes it nearly as large."""
    allowed = expected.isfinite().all(dim=0)  # some models ban tokens
    logits, expected = logits[:, allowed].float(), expected[:, allowed].float()
    error = ((logits - expected).std(dim=1) / expected.std(dim=1)).nan_to_num(1).mean()
    return bool(error <= min(20 * model.rounding, 0.2))


# Each exercise yields the logits after text[2] to text[6].


def _tree(reader: Reader, text: list[int], wrong: list[int]) -> Iterator[torch.Tensor]:
    """The text's next tokens lie behind wrong branches, and behind another sequence."""
    cache = reader.new_cache()
    yield reader.read([ForwardInput(cache, text[:3], [-1, 0, 1], [2])])[0]
    other = ForwardInput(reader.new_cache(), wrong[:3], [-1, 0, 1], [])
    tree = ForwardInput(cache, [text[3], *wrong[3:6], text[4], wrong[6], text[5]], [2, 3, 4, 5, 3, 7, 7], [0, 4, 6])
    yield reader.read([other, tree])[1]
    cache.keep(9)
    yield reader.read([ForwardInput(cache, text[6:], [5], [0])])[0]


def _chain(reader: Reader, text: list[int], wrong: list[int]) -> Iterator[torch.Tensor]:
    """Wrong guesses are taken back: the end of a call, and then two whole calls."""
    cache = reader.new_cache()
    yield reader.read([ForwardInput(cache, text[:3], [-1, 0, 1], [2])])[0]
    cache.keep(2)
    yield reader.read([ForwardInput(cache, [*text[3:5], *wrong[:3]], range(2, 7), range(5))])[0][:2]
    cache.keep(4)
    yield reader.read([ForwardInput(cache, text[5:6], [4], [0])])[0]
    for slot in (5, 6):
        reader.read([ForwardInput(cache, [wrong[slot]], [slot], [0])])
    cache.keep(5)
    yield reader.read([ForwardInput(cache, text[6:], [5], [0])])[0]


def _steps(reader: Reader, text: list[int], wrong: list[int]) -> Iterator[torch.Tensor]:
    cache = reader.new_cache()
    yield reader.read([ForwardInput(cache, text[:3], [-1, 0, 1], [2])])[0]
    for slot in range(3, len(text)):
        yield reader.read([ForwardInput(cache, [text[slot]], [slot - 1], [0])])[0]
