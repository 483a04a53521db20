"""The `evaluate` command."""

import json
from pathlib import Path
from typing import Annotated

import typer

from moodwire.config.base import ModelSettings
from moodwire.config.inference import ParsingSettings, SecondOpinionSettings
from moodwire.terminal import print_progress, sanitize_text
from moodwire_cli.file_options import (
    EncodingOption,
    LabelColumnOption,
    LabelMapOption,
    NeutralStarsOption,
    TextColumnOption,
    build_read_options,
)
from moodwire_cli.options import add_settings_options

app = typer.Typer(add_completion=False)


class EvaluateSettings(ModelSettings, SecondOpinionSettings, ParsingSettings):
    """The model, the optional second opinion and the message format."""


@app.command()
@add_settings_options
def evaluate(
    settings: EvaluateSettings,
    data: Annotated[list[Path], typer.Argument(help="Files of labelled texts.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print the metrics as JSON.")] = False,
    text_column: TextColumnOption = None,
    label_column: LabelColumnOption = None,
    label_map: LabelMapOption = None,
    neutral_stars: NeutralStarsOption = False,
    encoding: EncodingOption = None,
) -> None:
    """Evaluate a model on labelled data."""
    from moodwire.inference.scoring import load_second_opinion, score_texts
    from moodwire.store.loader import load_model
    from moodwire_cli.rendering import evaluation as rendering
    from moodwire_trainer.datasets.examples import Examples
    from moodwire_trainer.datasets.loader import DatasetOptions, load_dataset
    from moodwire_trainer.evaluation.metrics import compute_evaluation

    model = load_model(settings.model, settings)
    options = DatasetOptions(
        text_column=text_column,
        label_column=label_column,
        label_map=label_map,
        neutral_stars=neutral_stars,
        read_options=build_read_options(settings, encoding),
    )
    dataset = load_dataset(data, options)
    print_progress(dataset.format_summary())
    rendering.warn_about_class_mismatch(model, dataset.labels)
    second_opinion = load_second_opinion(settings)
    scored_batch = score_texts(dataset.texts, dataset.languages, model, second_opinion)
    evaluation = compute_evaluation(scored_batch.scores, Examples.from_texts(dataset.texts, dataset.labels).labels)

    document: rendering.JsonDocument = {"model": model.version}
    heading = f"On {evaluation.rows:,} rows"
    if second_opinion:
        routed_ratio = scored_batch.model_indexes.mean()
        document |= {"second_opinion": second_opinion.version, "second_opinion_share": routed_ratio}
        heading += f", of which {routed_ratio:.0%} went to {sanitize_text(second_opinion.version)}"
    if as_json:
        print(json.dumps(document | rendering.serialize_evaluation(evaluation)))
    else:
        print(f"{heading}:")
        rendering.print_metrics({f"Model {model.version}": evaluation})
        rendering.print_confusion_matrix(evaluation)
