"""The command `sfda`: reads the command line, runs a subcommand, and turns what goes wrong into an exit status."""

import pkgutil
import signal
import sys
import traceback
from collections.abc import Sequence

from sfda_lightning.commands.arguments import make_parser
from sfda_lightning.commands.output import explained, quiet
from sfda_lightning.commands.parsing import UsageError

RESUMABLE = ("adapt", "reproduce")


def main(arguments: Sequence[str] | None = None) -> None:
    """Run `sfda` with these arguments, or else with the process's. A failure raises `SystemExit`."""
    words = sys.argv[1:] if arguments is None else arguments
    args = make_parser().parse_args(words or ["--help"])
    try:
        with quiet(args.parser.options):
            pkgutil.resolve_name(args.run)(args)  # imported only now, since torch takes seconds
    except UsageError as error:
        args.parser.error(str(error))
    except (KeyboardInterrupt, SystemExit) as stop:
        # Lightning turns Ctrl-C into an exit with status 1.
        if not any(isinstance(it, KeyboardInterrupt) for it in (stop, stop.__context__)):
            raise
        resumes = " The same command goes on from the last whole epoch." if args.command in RESUMABLE else ""
        print(f"\nInterrupted.{resumes}", file=sys.stderr)
        sys.exit(128 + signal.SIGINT)
    except Exception as error:
        if args.traceback:
            traceback.print_exc()
        args.parser.exit(1, f"{args.parser.prog}: error: {explained(error, args.parser.options)}\n")
