"""The entry point: pick the command, and turn a mistake in the input into one message."""

import gc
import logging
import os
import signal
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from types import ModuleType

from tdoanet.cli.arguments import OWN_PARSERS, build_parser

BAD_INPUT, INTERRUPTED, BROKEN_PIPE = 2, 130, 141  # exit statuses; the last two are the shell's, 128 + the signal


def main(argv: Sequence[str] | None = None) -> int:
    """Run ``tdoanet`` with the arguments ``argv``, and return its exit status."""
    return run_command(_dispatch, argv)


def run_command(command: Callable[[list[str]], object], argv: Sequence[str] | None = None) -> int:
    """Call ``command(argv)`` and return an exit status. The package's messages and errors go to standard error."""
    log, handler = logging.getLogger("tdoanet"), _Messages()
    level, propagate = log.level, log.propagate
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        command(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has seen enough; Python must not flush to it again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return BROKEN_PIPE
    except (ValueError, OSError) as error:
        log.error(str(error))
        return BAD_INPUT
    except KeyboardInterrupt:
        log.info("Interrupted.")
        return INTERRUPTED
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagate
    return 0


def _dispatch(argv: list[str]) -> None:
    if argv and argv[0] in OWN_PARSERS:
        _import_command(argv[0]).main(argv[1:])
        return
    options = build_parser().parse_args(argv)
    # A scheduler's request to stop ends a run as Ctrl-C does, with its finished rows kept.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        _import_command(options.command).run(options)
    finally:
        signal.signal(signal.SIGTERM, previous)


def _import_command(name: str) -> ModuleType:
    """Importing torch makes many objects that never die. Sparing them garbage collection speeds start and exit."""
    gc.disable()
    try:
        return import_module(f"tdoanet.cli.{name}")
    finally:
        gc.freeze()
        gc.enable()


class _Messages(logging.Handler):
    """Writes to standard error, above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + record.getMessage(), file=sys.stderr)
