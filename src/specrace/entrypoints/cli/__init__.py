"""The `specrace` command. `commands` has the subcommands, and `*_options` the flags that they share.

The engine is imported only when a model is about to load, so that help and usage errors come at once.
"""

import gc
import sys

from specrace.entrypoints.cli import interrupts


def main() -> None:
    with interrupts.exiting_at_once():
        # Modules live until the exit, so the garbage collector's passes over them would only delay the start.
        gc.disable()
        from specrace.entrypoints.cli import app, console

        gc.freeze()
        gc.enable()
        console.prepare_streams()
    try:
        status = app.run(sys.argv[1:])
        console.drop_unwritable()
        interrupts.exit_at_once_from_now()
    except KeyboardInterrupt:
        interrupts.exit_now()
    sys.exit(status)
