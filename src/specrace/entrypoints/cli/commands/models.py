"""`specrace models`: list, download and remove the models in Hugging Face's cache."""

import sys
import time
from typing import Annotated

import typer

from specrace.entrypoints.cli import console, interrupts
from specrace.entrypoints.cli.help_pages import Command, Group
from specrace.errors import SpecraceError
from specrace.utils.hub_urls import model_name

models = typer.Typer(cls=Group)
_Names = Annotated[list[str], typer.Argument(metavar="MODEL", help="A hub id or URL, or REPO:Q4_K_M.")]


@models.callback(invoke_without_command=True)
def _list_by_default(context: typer.Context) -> None:
    """List, download and remove models."""
    if context.invoked_subcommand is None:
        list_models()


@models.command("list", cls=Command)
@models.command("ls", cls=Command, hidden=True)
def list_models() -> None:
    """List the downloaded models, with their sizes. This is the default."""
    from rich.filesize import decimal

    from specrace.checkpoints.hub_cache import UNFINISHED, cache_folder, list_downloads

    downloads = list_downloads()
    if not downloads:
        console.say(f"There are no models in {cache_folder()}; `specrace models pull MODEL` downloads one")
        return
    rows = [("MODEL", "SIZE", "DOWNLOADED")]
    for name, num_bytes, modified_s, remark in downloads:
        date = time.strftime("%Y-%m-%d", time.localtime(modified_s))
        rows.append((console.escape_controls(name), decimal(num_bytes), f"{date}  {remark}".rstrip()))
    width = max(len(row[0]) for row in rows)  # A name is never folded, so that it can be copied.
    console.write("".join(f"{name:{width}}  {size:>10}  {date}\n" for name, size, date in rows))
    console.say(f"{decimal(sum(download.num_bytes for download in downloads))} in {cache_folder()}")
    if unfinished_bytes := sum(download.num_bytes for download in downloads if download.remark == UNFINISHED):
        console.say(f"Unfinished downloads take {decimal(unfinished_bytes)}, which `specrace models rm NAME` frees")


@models.command(cls=Command)
def pull(
    names: _Names,
    draft: Annotated[bool, typer.Option(help="Also download the small model that drafts for it by default.")] = True,
) -> None:
    """Download models, so that they run without a network."""
    with interrupts.exiting_at_once():
        from specrace.engine.pulling import pull_model

    for name in map(model_name, names):
        for each in pull_model(name, with_draft=draft):
            console.say(f"{each} is ready")


@models.command("rm", cls=Command)
@models.command("remove", cls=Command, hidden=True)
def remove(names: _Names, yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False) -> None:
    """Remove downloaded models, after asking. Other programs that use Hugging Face's cache lose them too."""
    from rich.filesize import decimal

    from specrace.checkpoints.hub_cache import RemovalJob

    job = RemovalJob(list(map(model_name, names)))
    for removal in job.removals:
        if yes or _agrees(f"Remove {removal.name} ({decimal(removal.size())})?"):
            job.start()
            console.say(f"Removed {removal.name}, which freed {decimal(removal.execute())}")
        else:
            console.say(f"Kept {removal.name}")
    job.finish()


def _agrees(question: str) -> bool:
    try:
        return typer.confirm(console.escape_controls(question), err=True)
    except typer.Abort:
        if sys.stdin.isatty():
            raise KeyboardInterrupt from None
        raise SpecraceError("nobody answered, so the model stays; add --yes to remove it without asking") from None
