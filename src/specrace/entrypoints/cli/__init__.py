"""The `specrace` command: a file for each subcommand, and a file for each group of options that they share.

The engine is imported only when a model is about to load, so that help and usage errors come at once.
"""

import sys

from specrace.entrypoints.cli import interrupts


def main() -> None:
    with interrupts.exiting_at_once():
        from specrace.entrypoints.cli import app, streams

        streams.prepare()
    try:
        status = app.run(sys.argv[1:])
        streams.drop_unwritable()
        interrupts.exit_at_once_from_now()
    except KeyboardInterrupt:
        interrupts.exit_now()
    sys.exit(status)
