"""`specrace models`: list, download and remove the models in Hugging Face's cache, and list other programs' too."""

import sys
import time

import click
from rich.filesize import decimal

from specrace.entrypoints.cli import console, interrupts
from specrace.errors import SpecraceError
from specrace.utils.hub_urls import model_name

_names = click.argument("names", metavar="MODEL...", nargs=-1, required=True)


@click.group(invoke_without_command=True)
@click.pass_context
def models(context: click.Context) -> None:
    """List, download and remove models."""
    if context.invoked_subcommand is None:
        context.invoke(list_models)


@models.command("list")
def list_models() -> None:
    """List the downloaded models, Ollama's and LM Studio's too. This is the default."""
    from specrace.checkpoints.hub_cache import UNFINISHED, cache_folder, list_downloads, list_other_downloads

    downloads, others = list_downloads(), list_other_downloads()
    if not downloads and not others:
        console.say(f"There are no models in {cache_folder()}; `specrace models pull MODEL` downloads one")
        return
    rows = [("MODEL", "SIZE", "DOWNLOADED")]
    for name, num_bytes, modified_s, remark in downloads + others:
        date = time.strftime("%Y-%m-%d", time.localtime(modified_s))
        rows.append((console.escape_controls(name), decimal(num_bytes), f"{date}  {remark}".rstrip()))
    width = max(len(row[0]) for row in rows)  # A name is never folded, so that it can be copied.
    console.write("".join(f"{name:{width}}  {size:>10}  {date}\n" for name, size, date in rows))
    console.say(f"{decimal(sum(download.num_bytes for download in downloads))} in {cache_folder()}")
    if unfinished_bytes := sum(download.num_bytes for download in downloads if download.remark == UNFINISHED):
        console.say(f"Unfinished downloads take {decimal(unfinished_bytes)}, which `specrace models rm NAME` frees")


@models.command()
@_names
@click.option(
    "--draft/--no-draft", default=True, help="Also download the head or small model that drafts for it by default."
)
def pull(names: tuple[str, ...], draft: bool) -> None:
    """Download models, so that they run without a network.

    MODEL is a hub id or URL, or REPO:Q4_K_M.
    """
    with interrupts.exiting_at_once():
        from specrace.checkpoints.resolve import app_model_for
        from specrace.engine.loading import pull_model

    for name in map(model_name, names):
        for pulled in pull_model(name, with_draft=draft):
            elsewhere = app_model_for(pulled)
            console.say(f"{pulled} is ready" + (f"; {elsewhere.how_to('update', 'pull')}" if elsewhere else ""))


@models.command("rm")
@_names
@click.option("-y", "--yes", is_flag=True, help="Do not ask first.")
def remove(names: tuple[str, ...], yes: bool) -> None:
    """Remove downloaded models, after asking. Other programs that use Hugging Face's cache lose them too."""
    from specrace.checkpoints.hub_cache import RemovalJob

    job = RemovalJob(list(map(model_name, names)))
    for removal in job.removals:
        if yes or _agrees(f"Remove {removal.name} ({decimal(removal.size())})?"):
            job.start()
            console.say(f"Removed {removal.name}, which freed {decimal(removal.execute())}")
        else:
            console.say(f"Kept {removal.name}")
    job.finish()


for alias, command in ("ls", list_models), ("remove", remove):
    models.add_command(click.Command(alias, callback=command.callback, params=command.params, hidden=True))


def _agrees(question: str) -> bool:
    try:
        return click.confirm(console.escape_controls(question), err=True)
    except click.Abort:
        if sys.stdin.isatty():
            raise KeyboardInterrupt from None
        raise SpecraceError("nobody answered, so the model stays; add --yes to remove it without asking") from None
