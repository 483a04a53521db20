"""`moodwire status`, which reports a pipeline's health."""

from typing import Annotated

import msgspec
import typer

from moodwire.config.pipeline import StatusSettings
from moodwire.terminal import sanitize_text
from moodwire_cli.options import add_settings_options
from moodwire_cli.rendering.formatting import print_fields

app = typer.Typer(add_completion=False)

UNHEALTHY_EXIT_CODE = 3  # 1 is an error, and 2 is a usage error.


@app.command()
@add_settings_options
def status(
    settings: StatusSettings,
    as_json: Annotated[bool, typer.Option("--json", help="Print the status as JSON.")] = False,
) -> None:
    """Show the workers, lag, rate, model and dead letters. The exit status is 3 if the pipeline is unhealthy."""
    from moodwire.status import read_status
    from moodwire_cli.rendering.status import format_status_fields

    pipeline_status = read_status(settings)
    problems = list(pipeline_status.find_problems())
    if as_json:
        print(msgspec.json.encode({"healthy": not problems, "problems": problems} | vars(pipeline_status)).decode())
    else:
        health = typer.style("unhealthy" if problems else "healthy", "red" if problems else "green", bold=True)
        typer.echo(
            "\n  ".join([f"Pipeline {pipeline_status.pipeline} is {health}.", *map(sanitize_text, problems)]) + "\n"
        )
        print_fields(format_status_fields(pipeline_status))
    if problems:
        raise typer.Exit(UNHEALTHY_EXIT_CODE)
