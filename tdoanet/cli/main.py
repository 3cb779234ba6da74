"""The entry point: pick the command, and turn a mistake in the input into one message."""

import argparse
import gc
import io
import logging
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

from tdoanet import pipeline
from tdoanet.atomic import guarding
from tdoanet.cli.commands import COMMANDS

# Commands that parse their own options, shared with train.py and evaluate.py.
OWN_PARSERS = {
    "train": "train a delay network",
    "export": "write a delay network as ONNX",
    "evaluate": "run the studies and write their tables and figures",
}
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
    if isinstance(sys.stdout, io.TextIOWrapper):  # on Windows, redirected output is cp1252
        sys.stdout.reconfigure(errors="backslashreplace")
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
        with _importing():
            command = import_module(f"tdoanet.cli.{argv[0]}")
        command.main(argv[1:])
        return
    flags = vars(_parser().parse_args(argv))
    # A scheduler's request to stop ends a run as Ctrl-C does, with its finished rows kept.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with _importing():
            run = getattr(pipeline, flags.pop("command"))
        if modules := flags.pop("modules", None):
            from tdoanet.networks import import_networks

            with guarding(None if flags["output"] == "-" else Path(flags["output"])):
                import_networks(modules)
        run(flags.pop("inputs"), **flags)
    finally:
        signal.signal(signal.SIGTERM, previous)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tdoanet",
        description="Find where a sound or radio signal came from, with an error bar.",
        epilog="Try it: tdoanet simulate scene && "
        "tdoanet locate scene --sensors scene/sensors.csv --detect --plot map.png",
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (summary, add_options) in COMMANDS.items():
        add_options(commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}."))
    for name, summary in OWN_PARSERS.items():
        commands.add_parser(name, help=summary)
    return parser


@contextmanager
def _importing() -> Iterator[None]:
    """Importing torch makes many objects that never die. Sparing them garbage collection speeds start and exit."""
    if "torch" in sys.modules:  # the command was called from a program, whose collector is its own affair
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


class _Messages(logging.Handler):
    """Writes to standard error, above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + record.getMessage(), file=sys.stderr)
