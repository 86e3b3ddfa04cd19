"""`specrace devices`: list what the models can run on."""

import click

from specrace.entrypoints.cli import console, interrupts


@click.command()
@click.option("--recheck", is_flag=True, help="Forget the verdicts and speeds, and check each device again.")
def devices(recheck: bool) -> None:
    """List the CPU and the GPUs, with their verdicts and speeds.

    A device that has no verdict yet is checked first. The output is plain text, for pasting into a report.
    """
    with interrupts.exiting_at_once():
        from specrace.backends.gpu.report import report

    for line in report(starts_afresh=recheck):
        console.write(console.escape_controls(line) + "\n")
