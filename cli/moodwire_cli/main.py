"""The entry point: imports only the requested command, runs it, and prints user errors as one-line messages."""

import importlib
import logging
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import NoReturn

from moodwire.errors import MoodwireError, format_option_name, use_parameter_formatter
from moodwire.runtime import exit_on_interrupt, freeze_gc_after_loading

COMMANDS = {
    "demo": "Run the complete pipeline on a local broker.",
    "broker": "Run a single-node Kafka in the foreground.",
    "worker": "Label a stream, exactly once.",
    "feed": "Send messages to the input topic.",
    "tail": "Print events as they arrive.",
    "status": "Report a pipeline's health, lag and rate.",
    "summary": "Aggregate sentiment and list the top complaints.",
    "alert": "Post to a webhook when a subject's complaints rise.",
    "export": "Write posts to Parquet, CSV, xlsx or JSON Lines.",
    "score": "Label a file, without a broker.",
    "explain": "Show the features behind a text's label.",
    "sample": "Select texts to label (active learning).",
    "train": "Train, fine-tune or distil a model.",
    "evaluate": "Evaluate a model on labelled data.",
    "models": "Publish, promote and roll back in the model registry.",
    "dead-letters": "List and replay rejected messages (DLQ).",
}
EXTRA_BY_PACKAGE = {
    "jgo": "local",
    **dict.fromkeys(["fastavro", "google", "grpc_tools"], "registry"),
    **dict.fromkeys(
        ["jinja2", "matplotlib", "polars", "python_calamine", "scipy", "vaderSentiment", "xlsxwriter"], "train"
    ),
    **dict.fromkeys(["huggingface_hub", "onnxruntime", "torch", "transformers"], "teach"),
}
# The library parameters whose option has a different name.
_OPTION_BY_PARAMETER = {"base": "--from"}


def main() -> None:
    """Run the command that `sys.argv` names. Exit with status 1 on an error that the user can fix."""
    # kafka-python logs every retry. Moodwire reports the outcome instead.
    logging.getLogger("kafka").setLevel(logging.CRITICAL)
    try:
        with exit_on_interrupt(), freeze_gc_after_loading():
            command = _load_command()
        with use_parameter_formatter(_format_parameter_as_option):
            command()
    except MoodwireError as error:
        _exit_with_error(str(error))
    except BrokenPipeError:  # The reader closed the pipe, as `head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        _exit_with_error(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package not in EXTRA_BY_PACKAGE:
            raise
        extra = EXTRA_BY_PACKAGE[package]
        _exit_with_error(f"this needs the '{extra}' extra; in a clone of Moodwire, run: pip install '.[{extra}]'")


def _format_parameter_as_option(name: str) -> str:
    return _OPTION_BY_PARAMETER.get(name) or format_option_name(name)


def _exit_with_error(message: str) -> NoReturn:
    if logging.root.handlers:  # A log in JSON Lines format must remain valid.
        logging.error("%s", message)
        sys.exit(1)
    sys.exit(f"error: {message}")


def _load_command() -> Callable[[], object]:
    """Return the command that `sys.argv` names, or else the top-level command that lists them all."""
    import typer

    if len(sys.argv) > 1 and sys.argv[1] in COMMANDS:
        from moodwire_cli.options import GroupedHelpCommand

        name = sys.argv[1]
        app = importlib.import_module(f"moodwire_cli.commands.{name.replace('-', '_')}").app
        app.rich_markup_mode = None
        for command_info in app.registered_commands:
            command_info.cls = GroupedHelpCommand
        return partial(
            typer.main.get_command(app).main, sys.argv[2:], prog_name=f"moodwire {name}", max_content_width=120
        )
    app = typer.Typer(
        help="Label a Kafka stream of tweets and reviews by sentiment.",
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,  # Importing rich would dominate the start-up time.
    )

    @app.callback(invoke_without_command=True)
    def print_version(version: bool = typer.Option(False, "--version", help="Print the version and exit.")) -> None:
        if version:
            from importlib import metadata

            print(f"moodwire {metadata.version('moodwire')}")
            raise typer.Exit

    for name, summary in COMMANDS.items():
        app.command(name, help=summary)(lambda: None)
    return partial(app, prog_name="moodwire")
