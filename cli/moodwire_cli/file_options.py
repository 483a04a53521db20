"""The options that control how files are read. They are not `type` statements, which Typer does not resolve."""

from typing import Annotated

import typer

from moodwire.config.inference import ParsingSettings
from moodwire.files import ReadOptions

TextColumnOption = Annotated[
    str | None, typer.Option("--text-column", metavar="NAME", help="The text column or key, if it is not detected.")
]
EncodingOption = Annotated[
    str | None,
    typer.Option("--encoding", metavar="NAME", help="The file's encoding, such as cp1251. Default: detected."),
]
LabelColumnOption = Annotated[
    str | None,
    typer.Option("--label-column", metavar="NAME", help="The column of labels or stars, if it is not detected."),
]
LabelMapOption = Annotated[
    str | None,
    typer.Option(
        "--label-map",
        metavar="MAP",
        help="The label mapping: '1=negative,2=positive', '1..4=negative,5..6=skip,7..10=positive' or 'stars'.",
    ),
]
NeutralStarsOption = Annotated[
    bool, typer.Option("--neutral-stars", help="Read three stars as neutral. By default they are skipped.")
]


def build_read_options(settings: ParsingSettings, encoding: str | None, text_column: str | None = None) -> ReadOptions:
    """Return the read options for `settings`. `text_column` overrides `settings.text_path`."""
    return ReadOptions(
        text=(text_column,) if text_column else tuple(settings.text_path),
        id=settings.id_path,
        time=settings.time_path,
        language=settings.language_path,
        input_format=settings.input_format,
        encoding=encoding,
    )
