"""`specrace verify`: check that a model gives the replies of some receipts."""

from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING, Any

import click

from specrace.entrypoints.cli import console, interrupts
from specrace.entrypoints.cli.engine_options import MODEL_FLAGS, SCHEDULER_FLAGS, engine_config, load_engine
from specrace.entrypoints.cli.flags import Command, Flag
from specrace.errors import SpecraceError, errors_about
from specrace.outputs import Verification

if TYPE_CHECKING:
    from specrace.engine.core import EngineCore
    from specrace.engine.verification import Receipt

DOES_NOT_FOLLOW = 3
_FLAGS = [
    click.Argument(["file"]),
    Flag("-m --model", "NAME", "The model, as in the other commands.", unset="the receipt's, if it is downloaded"),
    Flag("--weights", "NAME", "The model's weights: stored, q8 or q4.", unset="the receipt's"),
    *(flag for flag in MODEL_FLAGS if flag.name in ("tokenizer", "chat_template", "backend", "device", "threads")),
    *SCHEDULER_FLAGS,
]


@click.command(cls=Command, params=_FLAGS)
def verify(file: str, **flags: Any) -> None:
    """Check that a model gives the replies of some receipts.

    FILE is a receipt or a batch job's output. A reply that does not follow exits with 3, and one that cannot be checked
    here with 1.
    """
    with interrupts.exiting_at_once():
        from specrace.engine import verification
        from specrace.entrypoints.cli.receipt_files import Claim, claims_in
    counts, last = Counter[str](), None

    def report(place: str, result: Verification) -> None:
        counts[result.outcome if result.outcome in ("valid", "invalid") else "unchecked"] += 1
        if not result:
            verdict = "INVALID" if result.outcome == "invalid" else "not checked"
            console.write(console.escape_controls(f"{place}: {verdict}: {result.message}") + "\n")

    def receipts() -> Iterator[tuple[Claim, "Receipt"]]:
        for claim in claims_in(file):
            try:
                if claim.receipt is None:
                    raise SpecraceError("the reply has no receipt; ask for one with --receipt")
                yield claim, verification.Receipt.read(claim.receipt)
            except SpecraceError as error:
                report(claim.place, Verification("not_checked", str(error)))

    unread = receipts()
    if (first := next(unread, None)) is None:
        raise SpecraceError(f"{file} has no receipt that can be checked; generate --receipt FILE makes one")
    for claim, result in verification.verify(_engine_for(first[1], flags), chain([first], unread)):
        report(claim.place, last := claim.judged(result))
    if counts.total() == 1 and last and last.completion:
        shown = f"Valid: {last.message}\n\nPrompt:\n{last.prompt}\n\nReply:\n{last.completion.text}\n"
        console.write(console.escape_controls(shown))
    elif counts.total() > 1:
        console.write(f"{counts['valid']} valid, {counts['invalid']} invalid, {counts['unchecked']} not checked\n")
    raise click.exceptions.Exit(DOES_NOT_FOLLOW if counts["invalid"] else int(bool(counts["unchecked"])))


def _engine_for(receipt: "Receipt", flags: dict[str, Any]) -> "EngineCore":
    """A receipt may come from anybody, so the name in it starts no download, and is not taken for a path."""
    from specrace.checkpoints.downloads import no_downloads
    from specrace.engine.receipts import public_name

    if not flags["model"] and public_name(receipt.model.name) != receipt.model.name:
        raise SpecraceError("the receipt's model has a path for its name; name it with --model")
    named = {"model": flags["model"] or receipt.model.name, "weights": flags["weights"] or receipt.model.weights}
    about = None if flags["model"] else "the receipt's model cannot be loaded, so download it or name it with --model"
    with errors_about(about), nullcontext() if flags["model"] else no_downloads():
        return load_engine(replace(engine_config(flags | named), draft="none"))
