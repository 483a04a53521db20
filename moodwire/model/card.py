"""The model card: a model's scoring parameters, training metadata and evaluation metrics.

The field names and their order are stored in artifacts, and determine a model's version.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue, model_validator

from moodwire.text.tokenizers import TokenizerSettings
from moodwire_schemas.labels import CLASS_COUNT, LABELS, Label

RecipeName = Literal["ngram", "freq", "counts"]
Ratio = Annotated[float, Field(ge=0, le=1)]

CONFIDENCE_BINS = 10


class _CardSection(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


def _define_optional_field(*, include_in_repr: bool = True) -> Any:
    """Return a field that is not serialized when it is None, so a model that predates it keeps its content hash."""
    return Field(default=None, exclude_if=lambda value: value is None, repr=include_in_repr)


class Pooling(_CardSection):
    """How feature weights are summed. The sum over a text's n features is scaled by (n + 1) ** -length_exponent."""

    count_repeats: bool
    length_exponent: Ratio


class EncoderSettings(_CardSection):
    """The dimensions of a contextual model's encoder, and the weight of its token head in a subject's logits."""

    vocabulary_size: Annotated[int, Field(ge=1)]
    embedding_size: Annotated[int, Field(ge=2, le=1024, multiple_of=2)]
    hidden_size: Annotated[int, Field(ge=16, le=1024, multiple_of=16)]
    layer_count: Annotated[int, Field(ge=1, le=8)]
    token_head_weight: Ratio


class Evaluation(_CardSection):
    """Metrics on a labelled data set.

    `confusion[i][j]` counts the rows of `classes[i]` that were predicted as `classes[j]`, and `unknown_rows[i]` those
    that were labelled `unknown`. A card that predates `unknown_rows` counts them in `confusion`, under their most
    probable class. If the labels come from a teacher, `agreement` replaces `accuracy`.
    """

    rows: int
    accuracy: float | None = _define_optional_field()
    agreement: float | None = _define_optional_field()
    macro_recall: float
    macro_f1: float
    log_loss: float
    calibration_error: float
    classes: tuple[Label, ...]
    confusion: list[list[int]]
    unknown_share: Ratio | None = _define_optional_field()
    unknown_rows: list[int] | None = _define_optional_field()


class DriftReference(_CardSection):
    """The expected values of the drift metrics for text that is distributed like the training data."""

    unknown_token_share: Ratio
    label_shares: dict[Label, Ratio]
    confidence_shares: Annotated[list[Ratio], Field(min_length=CONFIDENCE_BINS, max_length=CONFIDENCE_BINS)]


class DatasetSummary(_CardSection):
    """The row counts and the sources of the training data."""

    fitted_rows: dict[Label, int]
    held_out_rows: int
    sources: tuple[str, ...] = ()


class FitSummary(_CardSection):
    """The optimizer's result.

    `cost` is the mean loss before the last iteration, and `log_likelihood` is the sum over all rows after it. `theta`
    has a row for each fitted class: the intercept, then the coefficients that are common to all features.
    """

    steps: int
    cost: float
    log_likelihood: float
    penalty: float
    temperature: float
    theta: list[list[float]]


class ModelCard(_CardSection):
    """The content of an artifact other than its arrays."""

    recipe: RecipeName
    classes: tuple[Label, ...]
    languages: tuple[str, ...]
    tokenizer: TokenizerSettings
    pooling: Pooling
    intercepts: tuple[Annotated[float, Field(ge=-1e30, le=1e30)], ...]
    min_known_share: Ratio
    data: DatasetSummary
    options: dict[str, JsonValue]
    fit: FitSummary
    evaluation: Evaluation | None
    reference: DriftReference
    # The model whose probabilities were the training targets.
    teacher: str | None = _define_optional_field()
    # A Bloom filter of the training texts, for the gate.
    seen_texts: str | None = _define_optional_field(include_in_repr=False)
    # A tag for one of these languages relaxes the rules for `unknown`.
    trusted_languages: tuple[str, ...] | None = _define_optional_field()
    # None for a linear model.
    encoder: EncoderSettings | None = _define_optional_field()

    @model_validator(mode="after")
    def _validate_classes(self) -> Self:
        ordered_classes = [name for name in LABELS[:CLASS_COUNT] if name in self.classes]
        if len(self.classes) < 2 or list(self.classes) != ordered_classes:
            raise ValueError("classes must be two or three of negative, neutral and positive, in that order")
        if len(self.intercepts) != len(self.classes):
            raise ValueError(
                f"expected one intercept for each of {len(self.classes)} classes, got {len(self.intercepts)}"
            )
        if self.encoder and (len(self.classes) != CLASS_COUNT or self.tokenizer.ngram_version < 2):
            raise ValueError("a model with an encoder must have three classes and the tokenizer ngram-2 or later")
        if self.tokenizer.phrases and not self.tokenizer.ngram_version:
            raise ValueError(f"the tokenizer {self.tokenizer.name} does not support phrases")
        return self
