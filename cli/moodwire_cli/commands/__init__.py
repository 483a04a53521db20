"""One module for each command. Each defines a Typer `app`."""
