"""The `train` command."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from moodwire.config.base import MODEL_NAMES_HELP
from moodwire.config.inference import ParsingSettings
from moodwire.config.kafka import SchemaRegistrySettings
from moodwire.config.pipeline import PublishSettings
from moodwire.terminal import print_progress
from moodwire_cli.file_options import (
    EncodingOption,
    LabelColumnOption,
    LabelMapOption,
    NeutralStarsOption,
    TextColumnOption,
    build_read_options,
)
from moodwire_cli.options import add_settings_options
from moodwire_trainer.options import TrainOptions

app = typer.Typer(add_completion=False)

GATE_REJECTED_EXIT_CODE = 3  # 1 is a failure, and 2 a usage error.
DEFAULT_OUTPUT_PATH = Path("model.moodwire")


class TrainSettings(PublishSettings, ParsingSettings, SchemaRegistrySettings):
    """The cluster, the model store and the message format."""


@app.command()
@add_settings_options
def train(
    settings: TrainSettings,
    data: Annotated[list[Path] | None, typer.Argument(help="Files of texts, or directories of them.")] = None,
    topic: Annotated[str | None, Option(help="Read the texts from this topic.")] = None,
    teacher: Annotated[
        str | None, Option(metavar="NAME|DIRECTORY", help="Distil this Hugging Face model: it labels the texts.")
    ] = None,
    limit: Annotated[int | None, Option(min=1, help="Pseudo-label only a uniform sample of this size.")] = None,
    words: Annotated[Path | None, Option(help="A list of words and phrases with their labels.")] = None,
    out: Annotated[
        Path | None, Option(dir_okay=False, help=f"The model file. Default, unless published: {DEFAULT_OUTPUT_PATH}.")
    ] = None,
    publish: Annotated[bool, Option("--publish", help="Make it current, if it passes the quality gate.")] = False,
    shadow: Annotated[bool, Option("--shadow", help="Publish it as the shadow, not the current model.")] = False,
    gate_data: Annotated[list[Path] | None, Option(help="Run the gate on this file, not on the hold-out.")] = None,
    force: Annotated[bool, Option("--force", help="Publish even if the gate rejects it, or after a rollback.")] = False,
    report: Annotated[Path | None, Option(dir_okay=False, help="Also write an HTML report to this path.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print the result as JSON.")] = False,
    recipe: Annotated[str, Option(metavar="ngram|freq|counts", help="The kind of model.")] = TrainOptions.recipe,
    base: Annotated[str | None, Option("--from", metavar="MODEL", help=f"Fine-tune {MODEL_NAMES_HELP}.")] = None,
    holdout: Annotated[float, Option(help="The fraction of rows held out for evaluation.")] = TrainOptions.holdout,
    balanced: Annotated[bool, Option("--balanced", help="Weight the classes equally.")] = False,
    languages: Annotated[str | None, Option(help="Codes such as en,de. Default: inferred from the rows.")] = None,
    vocabulary: Annotated[Path | None, Option(help="The words that the counts recipe counts.")] = None,
    pooling: Annotated[str | None, Option(metavar="presence|counts", help="How to count a repeated word.")] = None,
    penalty: Annotated[float | None, Option(help="The L2 penalty. Default: tuned on validation folds.")] = None,
    step: Annotated[float | None, Option(help="Use gradient descent with this step size.")] = None,
    steps: Annotated[int | None, Option(help="The number of gradient descent iterations.")] = None,
    max_features: Annotated[int | None, Option(help="Prune the model to this many features.")] = None,
    text_column: TextColumnOption = None,
    label_column: LabelColumnOption = None,
    label_map: LabelMapOption = None,
    neutral_stars: NeutralStarsOption = False,
    encoding: EncodingOption = None,
) -> None:
    """Fit a model on your labels or a teacher's, and evaluate it on held-out rows."""
    from moodwire_cli.rendering.training import print_training_json, print_training_result
    from moodwire_trainer.datasets.loader import DatasetOptions
    from moodwire_trainer.workflow import TrainingJob, run_training_job

    source = topic or data or []
    if (data and topic) or not (source or words):
        raise typer.BadParameter("pass either files of texts or --topic, or pass --words alone")
    if (teacher or report) and not source:
        raise typer.BadParameter("--teacher and --report require files of texts or --topic")
    if limit and not teacher:
        raise typer.BadParameter("--limit requires --teacher")
    if (gate_data or force or shadow) and not publish:
        raise typer.BadParameter("--gate-data, --force and --shadow require --publish")
    job = TrainingJob(
        source=source,
        dataset_options=DatasetOptions(
            text_column=text_column,
            label_column=label_column,
            label_map=label_map,
            neutral_stars=neutral_stars,
            read_options=build_read_options(settings, encoding),
        ),
        train_options=TrainOptions(
            recipe=recipe,
            holdout=holdout,
            balanced=balanced,
            languages=None if languages is None else languages.replace(",", " ").split(),
            pooling=pooling,
            penalty=penalty,
            step=step,
            steps=steps,
            max_features=max_features,
        ),
        teacher=teacher,
        limit=limit,
        base=base,
        vocabulary_path=vocabulary,
        words_path=words,
        output_path=out or (None if publish else DEFAULT_OUTPUT_PATH),
        report_path=report,
        publish=publish,
        gate_paths=gate_data or [],
        force=force,
        as_shadow=shadow,
    )
    result = run_training_job(job, settings, print_progress)
    if as_json:
        print_training_json(result)
    else:
        print_training_result(result)
    if result.publication and not result.publication.published:
        raise typer.Exit(GATE_REJECTED_EXIT_CODE)
