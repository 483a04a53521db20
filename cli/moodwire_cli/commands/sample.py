"""The `sample` command."""

from pathlib import Path
from typing import Annotated

import typer
from pydantic import Field
from typer import Option

from moodwire.config.base import MODEL_NAMES_HELP
from moodwire.config.inference import ParsingSettings
from moodwire.config.kafka import SchemaRegistrySettings
from moodwire.config.pipeline import StoreSettings
from moodwire.errors import InputError, OutputError
from moodwire.files import read_batches
from moodwire.terminal import print_progress
from moodwire_cli.file_options import EncodingOption, TextColumnOption, build_read_options
from moodwire_cli.options import add_settings_options

app = typer.Typer(add_completion=False)


class SampleSettings(StoreSettings, ParsingSettings, SchemaRegistrySettings):
    """The model, the cluster and the message format."""

    model: str = Field("starter", description=f"The model whose uncertainty ranks the texts: {MODEL_NAMES_HELP}.")


@app.command()
@add_settings_options
def sample(
    settings: SampleSettings,
    out: Annotated[Path, Option(dir_okay=False, help="The .csv or .xlsx file to write for annotation.")],
    data: Annotated[list[Path] | None, typer.Argument(help="Files of texts, or directories of them.")] = None,
    topic: Annotated[str | None, Option(help="Read the texts from this topic.")] = None,
    count: Annotated[int, Option(min=1, max=10_000, help="The number of texts to select.")] = 300,
    disagreements: Annotated[
        bool, Option("--disagreements", help="Select only texts on which the current and shadow models disagree.")
    ] = False,
    text_column: TextColumnOption = None,
    encoding: EncodingOption = None,
) -> None:
    """Select uncertain, diverse texts to label (active learning)."""
    from moodwire.store.loader import load_model
    from moodwire_trainer.active_learning import collect_candidates, select_informative_texts, write_annotation_file

    if bool(data) == bool(topic):
        raise typer.BadParameter("pass either files of texts or --topic")
    if out.suffix.lower() not in (".csv", ".xlsx"):
        raise typer.BadParameter("--out must end in .csv or .xlsx")
    if out.exists():
        raise OutputError(f"{out} exists and may contain labels", hint="delete it, or pass another --out")
    model_name = "current" if disagreements else settings.model
    model = load_model(model_name, settings)
    shadow = load_model("shadow", settings) if disagreements else None
    options = build_read_options(settings, encoding, text_column)
    if topic:
        from moodwire_trainer.datasets.topic_loader import iter_topic_texts  # The Kafka client is slow to import.

        text_batches = iter_topic_texts(settings, topic, options)
    else:
        text_batches = (list(batch.parsed.texts) for path in data or [] for batch in read_batches(path, options))
    candidates = collect_candidates(text_batches, model, shadow)
    selected_texts = select_informative_texts(model, candidates, count)
    if not selected_texts:
        raise InputError("the models disagree on no text" if shadow else "no text needs a label")
    write_annotation_file(out, selected_texts, model, shadow)
    print_progress(f"Wrote {len(selected_texts):,} of {len(candidates):,} candidate texts to {out}, by priority.")
    print_progress(f"Fill in its label column, and run: moodwire train {out} --from {model_name}")
