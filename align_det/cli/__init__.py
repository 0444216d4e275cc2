"""The command line. It parses arguments and nothing else, and imports PyTorch only once they are valid.

Each `run_*` function adds its flags to a parser, and passes them as keywords to the `align_det` function of the same
name. A flag that is not given is omitted from the keywords, so that function's default applies.
"""

import argparse
import errno
import signal
import sys
from collections.abc import Callable, Sequence
from importlib.util import find_spec

from align_det import NO_DETECTRON2, __version__
from align_det.cli import data, model, train
from align_det.errors import UserError
from align_det.utils.memory import keep_freed_memory
from align_det.utils.text import discard_stdout, escape_control_chars

Command = Callable[[argparse.ArgumentParser, Sequence[str]], None]  # its docstring is its description in --help

_COMMANDS: dict[str, Command] = {
    "train": train.run_train,
    "evaluate": model.run_evaluate,
    "check": data.run_check,
    "predict": model.run_predict,
    "audit": model.run_audit,
    "export": model.run_export,
    "inspect": model.run_inspect,
    "compare": train.run_compare,
    "zoo": data.run_zoo,
}
_STORAGE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS)


def main(argv: Sequence[str] | None = None) -> None:
    """Parse `align-det COMMAND ...`, and run the command."""
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser("align-det", description="Train, evaluate and use object detectors.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in _COMMANDS.items():
        commands.add_parser(name, help=command.__doc__)
    name = parser.parse_args(argv[:1]).command
    run_command(_COMMANDS[name], argv[1:], f"align-det {name}")


def run_command(command: Command, argv: Sequence[str], program: str) -> None:
    parser = argparse.ArgumentParser(program, description=command.__doc__, argument_default=argparse.SUPPRESS)
    try:
        if find_spec("detectron2") is None:
            raise UserError(NO_DETECTRON2)
        keep_freed_memory()
        command(parser, argv)
        sys.stdout.flush()
    except UserError as error:
        sys.exit("\n".join(map(escape_control_chars, f"error: {error}".split("\n"))))
    except BrokenPipeError:  # stdout was closed while a command printed its result
        discard_stdout()
        sys.exit(128 + signal.SIGPIPE)
    except OSError as error:
        if error.errno not in _STORAGE_ERRORS:
            raise
        sys.exit(escape_control_chars(f"error: {error.filename or 'writing a file'}: {error.strerror}."))
    except KeyboardInterrupt as interrupt:
        print("Stopped.", file=sys.stderr)
        sys.exit(128 + getattr(interrupt, "signum", signal.SIGINT))
