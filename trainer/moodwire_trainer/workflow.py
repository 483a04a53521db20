"""The workflow of `moodwire train`: load the inputs, train or distil a model, write it, and publish it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from moodwire.config.kafka import ClusterSettings
from moodwire.config.pipeline import PublishSettings
from moodwire.errors import ConfigurationError, MoodwireError, format_parameter
from moodwire.files import ReadOptions
from moodwire.model import Model, artifact
from moodwire.store import open_store
from moodwire.store.loader import load_model
from moodwire.store.model_store import NoLoadableVersionError
from moodwire.terminal import sanitize_text
from moodwire.transformer import TransformerClassifier
from moodwire_schemas.labels import LABELS, Label
from moodwire_trainer.datasets.examples import Examples
from moodwire_trainer.datasets.loader import (
    Dataset,
    DatasetOptions,
    RawDataset,
    load_raw_files,
    read_vocabulary,
    resolve_labels,
)
from moodwire_trainer.distillation import build_distillation_examples
from moodwire_trainer.evaluation.gate import (
    GateResult,
    build_external_validation_set,
    build_holdout_validation_set,
    run_quality_gate,
)
from moodwire_trainer.options import ProgressCallback, TrainOptions, ignore_progress
from moodwire_trainer.overrides import apply_word_overrides, read_word_overrides
from moodwire_trainer.training import Training, train_from_examples


@dataclass(frozen=True, kw_only=True)
class TrainingJob:
    """The inputs and outputs of one run.

    Attributes:
        source: The name of a topic, or any number of files. If it is empty, the word list is applied to the base model.
        teacher: The name or directory of a transformer that labels the texts.
        limit: The maximum number of texts that the teacher labels.
        base: The name of the model to adapt. With an empty `source`, the default is the starter.
        vocabulary_path: The file that supplies `train_options.vocabulary`.
        words_path: The file that supplies `train_options.words`.
        gate_paths: Labelled files that the gate uses instead of the hold-out.
        force: Whether to publish manually, which overrides both the gate and the pause after a rollback.
    """

    source: list[Path] | str
    dataset_options: DatasetOptions
    train_options: TrainOptions
    teacher: str | None
    limit: int | None
    base: str | None
    vocabulary_path: Path | None
    words_path: Path | None
    output_path: Path | None
    report_path: Path | None
    publish: bool
    gate_paths: list[Path]
    force: bool
    as_shadow: bool


@dataclass(frozen=True, kw_only=True)
class Publication:
    """The outcome of an attempt to publish. `role` is "current", "shadow", or None if the model was rejected."""

    store_location: str
    gate_result: GateResult
    role: str | None
    paused_by_rollback: bool

    @property
    def published(self) -> bool:
        """Whether the model was added to the store."""
        return self.role is not None


@dataclass(frozen=True, kw_only=True)
class TrainingJobResult:
    """The outcome of a `TrainingJob`.

    Attributes:
        training: None if only a word list was applied.
        dropped: The number of dropped rows, by reason.
        publication: None unless the job publishes.
    """

    model: Model
    training: Training | None
    words: Mapping[str, Label] | None
    dropped: dict[str, int]
    publication: Publication | None


@dataclass(frozen=True, kw_only=True)
class TrainingInputs:
    """The rows of a job. `dataset` has no labels if they are optional, and `gold_dataset` has its labelled rows."""

    dataset: Dataset
    gold_dataset: Dataset
    gate_dataset: Dataset | None


def run_training_job(
    job: TrainingJob, settings: PublishSettings, progress: ProgressCallback = ignore_progress
) -> TrainingJobResult:
    """Run `job`. `settings` locate the cluster and the model store, and `progress` receives status messages."""
    _check_output_paths(job)
    options = replace(
        job.train_options,
        vocabulary=read_vocabulary(job.vocabulary_path) if job.vocabulary_path else None,
        words=read_word_overrides(job.words_path) if job.words_path else None,
    )
    base_name = job.base or (None if job.source else artifact.STARTER)
    base = load_model(base_name, settings) if base_name else None
    if job.publish:
        with open_store(settings) as store:
            store.read_manifest()  # An unreachable store must fail before the training, not after it.
    dataset_options = replace(job.dataset_options, labelled=not job.teacher)
    inputs = load_training_inputs(settings, job.source, job.gate_paths, dataset_options, progress)

    if base and options.words and not job.source:
        training = None
        model = apply_word_overrides(base, options.words)
    else:
        training = _train_model(job, inputs, options, base, progress)
        model = training.model

    if job.output_path:
        artifact.save(model, job.output_path)
        progress(f"Wrote {job.output_path}")
    if job.report_path and training:
        from moodwire_trainer.report import write_report  # Matplotlib is slow to import.

        write_report(training, job.report_path)
        progress(f"Wrote {job.report_path}")
    publication = None
    if job.publish:
        publication = _publish_through_gate(job, settings, model, training, inputs.gate_dataset, progress)
    return TrainingJobResult(
        model=model, training=training, words=options.words, dropped=inputs.dataset.dropped, publication=publication
    )


def _check_output_paths(job: TrainingJob) -> None:
    data_paths = [] if isinstance(job.source, str) else job.source
    input_paths = [*data_paths, *job.gate_paths, job.vocabulary_path, job.words_path]
    used_paths = {path.resolve() for path in input_paths if path}
    for path in filter(None, (job.output_path, job.report_path)):
        if path.resolve() in used_paths:
            raise ConfigurationError(f"output path {path} would overwrite an input or another output")
        used_paths.add(path.resolve())


def load_training_inputs(
    settings: ClusterSettings,
    source: list[Path] | str,
    gate_paths: list[Path],
    options: DatasetOptions,
    progress: ProgressCallback = ignore_progress,
) -> TrainingInputs:
    """Load `source`, a topic or any number of files, and `gate_paths`. They use one label scheme where possible."""
    if source:
        progress("Reading the data")
    labelled_options = replace(options, labelled=True)
    if isinstance(source, str):  # The field paths and the input format apply only to the topic.
        labelled_options = replace(labelled_options, read_options=ReadOptions(encoding=options.read_options.encoding))
    gate_sources = load_raw_files(gate_paths, labelled_options) if gate_paths else []
    if isinstance(source, str):
        from moodwire_trainer.datasets.topic_loader import load_raw_topic  # The Kafka client is slow to import.

        training_sources = [load_raw_topic(settings, source, options)]
    else:
        training_sources = load_raw_files(source, options) if source else []

    gate_dataset = None
    if gate_sources:
        gate_dataset = resolve_labels(gate_sources, labelled_options, other_sources=training_sources)
    dataset = resolve_labels(training_sources, options, other_sources=gate_sources)
    if source:
        progress(dataset.format_summary())
    gold_dataset = dataset
    if not options.labelled:
        gold_dataset = _resolve_gold_labels(training_sources, gate_sources, labelled_options, progress)
    return TrainingInputs(dataset=dataset, gold_dataset=gold_dataset, gate_dataset=gate_dataset)


def _resolve_gold_labels(
    sources: Sequence[RawDataset],
    gate_sources: Sequence[RawDataset],
    options: DatasetOptions,
    progress: ProgressCallback,
) -> Dataset:
    """Return the rows of `sources` that have a gold label.

    With a teacher, labels are optional. So a label column that cannot be mapped is ignored, unless it was specified.
    """
    all_sources = [*sources, *gate_sources]
    labelled_sources = []
    for source in sources:
        if all(label.value in ("", "None") for label in source.labels):
            continue
        try:
            resolve_labels([source], options, other_sources=all_sources)
        except MoodwireError as error:
            if options.label_column:
                raise
            progress(f"Note: only the teacher labels {sanitize_text(str(error))}.")
        else:
            labelled_sources.append(source)
    gold_dataset = resolve_labels(labelled_sources, options, other_sources=all_sources)
    if gold_dataset.texts:
        progress(f"{len(gold_dataset.texts):,} of them have labels, which are combined with the teacher's")
    return gold_dataset


def _train_model(
    job: TrainingJob, inputs: TrainingInputs, options: TrainOptions, base: Model | None, progress: ProgressCallback
) -> Training:
    if job.teacher:
        progress("Loading the teacher")
        examples = build_distillation_examples(
            TransformerClassifier(job.teacher, job.dataset_options.label_map),
            dataset=inputs.dataset,
            gold_dataset=inputs.gold_dataset,
            base=base,
            limit=job.limit,
            languages=options.languages,
        )
    else:
        examples = _convert_to_examples(inputs.dataset)
    training = train_from_examples(examples, options, base, progress=progress)
    fitted_classes = {LABELS[index] for index in training.fitted.get_class_indexes()}
    for name in set(training.model.classes) - fitted_classes:
        progress(f"Note: no row is {name}, so the model inherits that class from its base.")
    return training


def _convert_to_examples(dataset: Dataset) -> Examples:
    return Examples.from_texts(dataset.texts, dataset.labels, languages=dataset.languages)


def _publish_through_gate(
    job: TrainingJob,
    settings: PublishSettings,
    candidate: Model,
    training: Training | None,
    gate_dataset: Dataset | None,
    progress: ProgressCallback,
) -> Publication:
    with open_store(settings) as store:
        manifest = store.read_manifest()
        try:
            serving = store.load_serving_model(manifest)
        except NoLoadableVersionError:
            if not job.force:
                raise NoLoadableVersionError(
                    f"no version in the history of {store.location} can be loaded",
                    hint=f"the gate has no model to compare with, so publish with {format_parameter('force')}",
                ) from None
            serving = artifact.load_artifact(artifact.STARTER)
        if training and not gate_dataset:
            validation_set = build_holdout_validation_set(training, serving, progress)
        else:
            gate_examples = _convert_to_examples(gate_dataset or Dataset())
            validation_set = build_external_validation_set(candidate, serving, gate_examples)
        gate_result = run_quality_gate(candidate, serving, validation_set, manifest.rolled_back)
        role = None
        if gate_result.passed or job.force:
            # The gate's result is valid only while the serving model is the one that it compared with.
            expected_manifest = None if job.force else manifest
            manifest = store.publish_model(
                candidate, settings.keep, as_shadow=job.as_shadow, expected_manifest=expected_manifest
            )
            role = manifest.get_role(candidate.version)
    return Publication(
        store_location=store.location,
        gate_result=gate_result,
        role=role,
        paused_by_rollback=manifest.paused_by_rollback,
    )
