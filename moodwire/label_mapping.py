"""Maps a file's labels to sentiment labels: words, a common numeric scheme, star ratings, or the user's label map."""

import re
import unicodedata
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from moodwire.errors import ConfigurationError, LabelMappingError, format_parameter
from moodwire_schemas.labels import Label


@dataclass(frozen=True)
class DroppedLabel:
    """The mapping of a label whose rows are excluded. Reports count such rows by `reason`."""

    reason: str


type MappedLabel = Label | DroppedLabel
type NormalizedLabel = str | float  # A number, or lower-case words.
type LabelScheme = dict[NormalizedLabel, MappedLabel]

SKIP_KEYWORD = "skip"
STARS_KEYWORD = "stars"
_INTENSIFIERS = ("", "very ", "extremely ", "strongly ", "somewhat ", "slightly ")
_WORDS_BY_LABEL: dict[Label, tuple[str, ...]] = {
    "negative": ("negative", "neg", "bad", "poor", "terrible", "dissatisfied", "not recommended", "false"),
    "neutral": ("neutral", "neu", "average", "neither satisfied nor dissatisfied"),
    "positive": ("positive", "pos", "good", "great", "excellent", "satisfied", "recommended", "true"),
}
LABEL_WORDS: dict[NormalizedLabel, Label] = {
    adverb + word: label for label, words in _WORDS_BY_LABEL.items() for word in words for adverb in _INTENSIFIERS
}
NON_SENTIMENT_LABELS = {"irrelevant", "mixed", "unknown", "unsup"}
MISSING_VALUES = {"", "na", "n/a", "#n/a", "nan", "none", "null", "-", "#div/0!", "#value!", "#ref!", "#name?", "#num!"}
LABEL_SCHEMES: list[LabelScheme] = [
    {0: "negative", 1: "positive"},
    {-1: "negative", 1: "positive"},
    {-1: "negative", 0: "neutral", 1: "positive"},
    {-2: "negative", -1: "negative", 0: "neutral", 1: "positive", 2: "positive"},
    {0: "negative", 4: "positive"},
    {0: "negative", 2: "neutral", 4: "positive"},
    {"no": "negative", "yes": "positive"},
]
NUMBER_PATTERN = re.compile(r"[+-]?\d+(?:[.,]\d+)?(?:e[+-]?\d+)?")
# A number that states its scale, as in "4 stars", "4/5", "Rated 4 out of 5" and "4,0 von 5 Sternen".
_OUT_OF_FIVE = r"(?: ?/ ?| (?!to )[^\d-]+ )5(?:[.,]0)?(?: \D+)?"
_STAR_RATING = re.compile(rf"(?:\D+ )?(\d(?:[.,]\d+)?)(?:{_OUT_OF_FIVE}|[ -]?(?:stars?|[★⭐]))")
_STAR_SYMBOLS = re.compile("[★⭐]{1,5}☆*")
_NUMBER_WORDS = ("zero", "one", "two", "three", "four", "five")
_NUMBER_WORD = re.compile(rf"\b(?:{'|'.join(_NUMBER_WORDS)})\b")
MAX_PARSED_LABEL_LENGTH = 100
MAX_DISPLAYED_LABELS = 12
EXAMPLE_LABELS_BY_COUNT = {2: ["negative", "positive"], 3: ["negative", "neutral", "positive"]}


class UnmappedLabelsError(LabelMappingError):
    """Some labels match neither a known scheme nor the label map.

    Attributes:
        labels: Those labels, normalized.
    """

    labels: frozenset[NormalizedLabel]


def map_labels(
    labels: Collection[str],
    labels_by_file: Sequence[Collection[str]],
    *,
    is_rating_column: bool,
    label_map: str | None,
    neutral_stars: bool,
    label_map_parameter: str = "label_map",
) -> dict[str, MappedLabel]:
    """Map each distinct label of one file to a sentiment label, or to the reason why its rows are dropped.

    >>> files = [["0", "1.0"], ["-1", "0"]]
    >>> map_labels(files[0], files, is_rating_column=False, label_map=None, neutral_stars=False)
    {'0': 'neutral', '1.0': 'positive'}

    Args:
        labels: The distinct labels, as written in the file.
        labels_by_file: The distinct labels of every file that is read with this one, including `labels`.
        is_rating_column: Whether the column's name indicates star ratings.
        label_map: "stars", or entries such as "0=negative,1..3=skip". None infers the scheme.
        neutral_stars: Whether a rating between two and four stars is neutral, rather than dropped.
        label_map_parameter: The name by which error messages refer to `label_map`.

    Raises:
        ConfigurationError: An entry of `label_map` is malformed.
        UnmappedLabelsError: A label has no mapping.
    """
    value_by_label = {label: _normalize_label(label) for label in labels}
    values = set(value_by_label.values())
    present_values = values - MISSING_VALUES
    mapping: LabelScheme = {value: DroppedLabel(f"labelled {value}") for value in NON_SENTIMENT_LABELS}
    mapping |= LABEL_WORDS
    codes = present_values - mapping.keys()
    if not label_map and any(_parse_star_rating(_fold_label(label)) for label in labels):
        label_map = STARS_KEYWORD if all(_is_in_range(code, 1, 5) or isinstance(code, str) for code in codes) else None
    if not label_map:
        codes_by_file = [
            set(map(_normalize_label, file_labels)) - MISSING_VALUES - mapping.keys() for file_labels in labels_by_file
        ]
        mapping |= _infer_scheme(codes, codes_by_file, is_rating_column, neutral_stars)
    elif _normalize_label(label_map) == STARS_KEYWORD:
        mapping |= _build_star_scheme(codes, neutral_stars)
    else:
        mapping |= _parse_label_map(label_map, values, label_map_parameter)
    if unmapped_values := present_values - mapping.keys():
        raise _build_unmapped_labels_error(unmapped_values, label_map_parameter)
    return {label: mapping.get(value, DroppedLabel("no label")) for label, value in value_by_label.items()}


def _fold_label(label: str) -> str:
    folded = unicodedata.normalize("NFKC", label).casefold().removeprefix("__label__").replace("\ufe0f", "")
    words = " ".join(folded.replace("_", " ").replace("−", "-").split()).removesuffix(".")
    return _NUMBER_WORD.sub(lambda word: str(_NUMBER_WORDS.index(word[0])), words)


def _parse_star_rating(folded_label: str) -> float | None:
    """Return the number of stars, if `folded_label` states that it is a rating out of five."""
    if _STAR_SYMBOLS.fullmatch(folded_label):
        return float(len(folded_label.rstrip("☆")))
    match = _STAR_RATING.fullmatch(folded_label) if len(folded_label) <= MAX_PARSED_LABEL_LENGTH else None
    return float(match[1].replace(",", ".")) if match else None


def _normalize_label(label: str) -> NormalizedLabel:
    folded_label = _fold_label(label)
    if NUMBER_PATTERN.fullmatch(folded_label):
        return float(folded_label.replace(",", "."))
    return _parse_star_rating(folded_label) or folded_label


def _is_in_range(value: NormalizedLabel, low: float, high: float) -> bool:
    return isinstance(value, float) and low <= value <= high


def _infer_scheme(
    codes: set[NormalizedLabel], codes_by_file: list[set[NormalizedLabel]], is_rating_column: bool, neutral_stars: bool
) -> LabelScheme:
    """Map `codes` by a scheme that contains them, and all of whose codes occur in the files that conform to it.

    The result is empty if there is no such scheme, or if several disagree.
    """
    complete_schemes: list[Mapping[NormalizedLabel, MappedLabel]] = [
        scheme
        for scheme in LABEL_SCHEMES
        if scheme.keys() == _merge_conforming_files(codes_by_file, scheme.__contains__)
    ]
    ratings = _merge_conforming_files(codes_by_file, lambda value: _is_in_range(value, 1, 5))
    if _is_star_scale(ratings, is_rating_column):
        complete_schemes.append(_build_star_scheme(ratings, neutral_stars))
    candidates = [scheme for scheme in complete_schemes if codes <= scheme.keys()]
    # 0/1 is a subset of -1/0/1 if other files contain the rest. If those contain only -1/1, it is ambiguous.
    if any(-1 in file_codes and file_codes != {-1, 1} for file_codes in codes_by_file):
        candidates = [scheme for scheme in candidates if not any(scheme.keys() < other.keys() for other in candidates)]
    mappings = [{code: scheme[code] for code in codes} for scheme in candidates]
    if mappings and all(mapping == mappings[0] for mapping in mappings):
        return mappings[0]
    # If ratings are mixed with an unknown word, the error lists only that word.
    return _build_star_scheme(codes, neutral_stars) if _is_star_scale(codes, is_rating_column) else {}


def _merge_conforming_files(
    codes_by_file: list[set[NormalizedLabel]], is_valid: Callable[[NormalizedLabel], bool]
) -> set[NormalizedLabel]:
    """Return the union of the codes of those files in which every code is valid."""
    return {code for file_codes in codes_by_file if all(map(is_valid, file_codes)) for code in file_codes}


def _is_star_scale(values: set[NormalizedLabel], is_rating_column: bool) -> bool:
    """Require a high rating, because 1/2 and 1/2/3 may also be class indexes."""
    numbers = [value for value in values if isinstance(value, float)]
    return bool(numbers) and min(numbers) >= 1 and (4 if is_rating_column else 5) <= max(numbers) <= 5


def _build_star_scheme(values: set[NormalizedLabel], neutral_stars: bool) -> LabelScheme:
    return {value: _map_rating(value, neutral_stars) for value in values if _is_in_range(value, 1, 5)}


def _map_rating(rating: NormalizedLabel, neutral_stars: bool) -> MappedLabel:
    if _is_in_range(rating, 4, 5):
        return "positive"
    if _is_in_range(rating, 1, 2):
        return "negative"
    # The reasons of dropped rows are keys in reports, so they do not depend on the parameter formatter.
    return "neutral" if neutral_stars else DroppedLabel("with three stars (--neutral-stars keeps them)")


def _parse_label_map(label_map: str, values: set[NormalizedLabel], label_map_parameter: str) -> LabelScheme:
    """Parse the entries of `label_map`. A range such as 1..3 maps those of `values` that it contains."""
    scheme: LabelScheme = {}
    for entry in label_map.split(","):
        source, equals_sign, target = entry.rpartition("=")
        target_value = _normalize_label(target)
        mapped_label: MappedLabel | None = (
            DroppedLabel("skipped by --label-map") if target_value == SKIP_KEYWORD else LABEL_WORDS.get(target_value)
        )
        if not equals_sign or mapped_label is None:
            raise ConfigurationError(
                f"{format_parameter(label_map_parameter)}: {entry!r} should be "
                f"LABEL=negative, =neutral, =positive or ={SKIP_KEYWORD}"
            )
        low, _, high = map(_normalize_label, source.partition(".."))
        if isinstance(low, float) and isinstance(high, float):
            scheme |= {value: mapped_label for value in values if _is_in_range(value, low, high)}
        else:
            scheme[_normalize_label(source)] = mapped_label
    return scheme


def _build_unmapped_labels_error(values: set[NormalizedLabel], label_map_parameter: str) -> UnmappedLabelsError:
    numbers = sorted(value for value in values if isinstance(value, float))
    quoted_words = sorted(repr(value[:40]) for value in values if isinstance(value, str))
    names = [f"{number:g}" for number in numbers] + quoted_words
    formatted_names = ", ".join(names[:MAX_DISPLAYED_LABELS])
    if len(names) > MAX_DISPLAYED_LABELS:
        formatted_names += f" and {len(names) - MAX_DISPLAYED_LABELS:,} more"
    if not quoted_words and len(names) in EXAMPLE_LABELS_BY_COUNT:
        example = ",".join(map("{}={}".format, names, EXAMPLE_LABELS_BY_COUNT[len(names)], strict=True))
    elif len(numbers) > 3:
        example = _suggest_scale_map(numbers)
    else:
        example = ",".join(name.strip("'") + "=MEANING" for name in names[:MAX_DISPLAYED_LABELS])
    parameter = format_parameter(label_map_parameter)
    alternative = f" (or {parameter} {STARS_KEYWORD})" if all(_is_in_range(value, 1, 5) for value in values) else ""
    error = UnmappedLabelsError(
        f"cannot infer the sentiment of these labels: {formatted_names}",
        hint=f"map each to negative, neutral, positive or {SKIP_KEYWORD}, as in {parameter} '{example}'{alternative}, "
        f"or select another column with {format_parameter('label_column')}",
    )
    error.labels = frozenset(values)
    return error


def _suggest_scale_map(numbers: list[float]) -> str:
    """Return an example label map for a scale with the ascending values `numbers`.

    >>> _suggest_scale_map([0, 1, 2, 3, 4]), _suggest_scale_map([1, 2, 7, 10])
    ('0..1=negative,2=neutral,3..4=positive', '1..4=negative,5..6=skip,7..10=positive')
    """
    low = numbers[0]
    high = numbers[-1]
    if not all(float(number).is_integer() for number in numbers):
        third = (high - low) / 3  # Where ranges overlap, the later entry takes precedence.
        return f"{low}..{high}=neutral,{low}..{low + third:g}=negative,{high - third:g}..{high}=positive"
    polar_width = max(2, (high - low + 1) * 2 // 5)
    middle_low = low + polar_width
    middle_high = high - polar_width
    entries = [f"{low:g}..{middle_low - 1:g}=negative"]
    if middle_low == middle_high:
        entries.append(f"{middle_low:g}=neutral")
    elif middle_low < middle_high:
        entries.append(f"{middle_low:g}..{middle_high:g}=skip")
    entries.append(f"{middle_high + 1:g}..{high:g}=positive")
    return ",".join(entries)
