"""The `inknet` command group, with the error and signal handling that all commands share."""

import io
import logging
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import click

from inknet import __version__
from inknet.cli import data, explain, inspect, model, read, serve, sweep, train
from inknet.cli.console import INTERRUPTED_STATUS, print_status
from inknet.errors import InknetError, InknetWarning


class _CommandGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)  # Registration order; Click's default is alphabetical.

    def invoke(self, ctx: click.Context) -> object:
        try:
            with _print_warnings():
                return super().invoke(ctx)
        except KeyboardInterrupt:  # Click would exit with status 1, as for an error.
            sys.exit(INTERRUPTED_STATUS)
        except BrokenPipeError:  # Click exits without a message.
            raise
        except (InknetError, OSError) as error:
            raise click.ClickException(str(error)) from error
        except MemoryError as error:
            raise click.ClickException(
                "Out of memory. Use less data, smaller layers or a smaller batch."
            ) from error


@contextmanager
def _print_warnings() -> Iterator[None]:
    """Print warnings as one line, without a source location."""
    with warnings.catch_warnings(action="default", category=InknetWarning):
        warnings.showwarning = lambda message, *_, **__: print_status(f"Warning: {message}")
        yield


class _CompilationNoticeHandler(logging.Handler):
    """Explains the delay when the first kernel is compiled."""

    def emit(self, record: logging.LogRecord) -> None:
        print_status("Compiling for this processor. This takes a few seconds, on first use only.")
        logging.getLogger(record.name).removeHandler(self)


app = _CommandGroup(
    help="Train small neural networks fast, see inside them, and read handwritten digits.",
    commands=[
        train.train_model,
        model.test_model,
        model.predict_labels,
        data.show_data,
        data.convert_data,
        read.read_images,
        sweep.sweep_settings,
        explain.explain_network,
        inspect.inspect_model,
        serve.serve_page,
        model.export_model,
    ],
)
click.version_option(__version__, message="inknet %(version)s")(app)


def main() -> None:
    """Run the command in `sys.argv`."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A pipe's code page may lack some characters.
        sys.stdout.reconfigure(errors="backslashreplace")
    # As KeyboardInterrupt, SIGTERM unwinds the stack: results are saved, temporary files deleted.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    compilation_logger = logging.getLogger("inknet.compile")
    compilation_logger.setLevel(logging.INFO)
    compilation_logger.addHandler(_CompilationNoticeHandler())
    app(prog_name="inknet")
