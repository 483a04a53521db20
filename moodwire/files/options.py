"""The options for reading a file, lookup of the fields that they name, and messages that all readers share."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from moodwire.errors import ConfigurationError, InputError, format_parameter
from moodwire.parsing.field_aliases import normalize_field_name
from moodwire.parsing.field_paths import FieldPaths
from moodwire.parsing.parser import MessageParser
from moodwire.terminal import format_truncated_list

MAX_DISPLAYED_NAMES = 20
MAX_DISPLAYED_NAME_LENGTH = 60
MAX_DISPLAYED_VALUE_LENGTH = 40


class MissingColumnError(InputError):
    """A required or requested column, key or path does not exist in the input."""


@dataclass(frozen=True)
class ReadOptions:
    """Which fields to read from a file, and how.

    A field is a column name, a 1-based column number or a path into a message. An unset field is detected by its
    common aliases.

    Attributes:
        text: The fields that are joined to form the text.
        id: The field with the id.
        time: The field with the timestamp.
        language: The field with the language tag.
        copy: Additional fields to copy into `ParsedBatch.fields`.
        label: The field with the label.
        input_format: A message format, "auto", or "text" for one text per line.
        encoding: A codec name. None detects the encoding.
        labels: Whether labels are read, and whether a file without them is an error.
        needs_ids_and_times: False skips a table's id and timestamp columns.
        unescape_formulas: Remove the formula escape from CSV cells. Other formats are written without it.
    """

    text: tuple[str, ...] = ()
    id: str | None = None
    time: str | None = None
    language: str | None = None
    copy: tuple[str, ...] = ()
    label: str | None = None
    input_format: str = "auto"
    encoding: str | None = None
    labels: Literal["ignored", "optional", "required"] = "ignored"
    needs_ids_and_times: bool = True
    unescape_formulas: bool = False

    @property
    def reads_labels(self) -> bool:
        """Whether labels are optional or required."""
        return self.labels != "ignored"

    def create_parser(self) -> MessageParser:
        """Create a message parser that treats the fields as paths."""
        try:
            paths = FieldPaths(text=self.text, id=self.id, time=self.time, language=self.language, copy=self.copy)
            return MessageParser(self.input_format, paths, labelled=self.reads_labels)
        except ValueError as error:
            raise ConfigurationError(str(error)) from None


def find_field_name(requested_name: str, names: Sequence[str]) -> str | None:
    """Return the item of `names` that equals `requested_name`, exactly or else ignoring case and punctuation."""
    if requested_name in names:
        return requested_name
    normalized_name = normalize_field_name(requested_name)
    return next((name for name in names if normalized_name and normalize_field_name(name) == normalized_name), None)


def format_names(names: Iterable[str]) -> str:
    """Return a quoted, comma-separated list of `names`, truncated to a bounded length."""
    return format_truncated_list(list(map(_quote_name, names)), MAX_DISPLAYED_NAMES)


def describe_selected_fields(names_by_role: Mapping[str, Sequence[str | None]]) -> str:
    """Describe which fields supply each role. Roles without a field are omitted.

    >>> describe_selected_fields({"text": ["Title", "Body"], "id": [None], "time": ["at"]})
    "text from 'Title' and 'Body', time from 'at'"
    """
    descriptions = []
    for role, names in names_by_role.items():
        if quoted_names := [_quote_name(name) for name in names if name is not None]:
            descriptions.append(f"{role} from {' and '.join(quoted_names)}")
    return ", ".join(descriptions)


def format_time_warning(example: object) -> str:
    """Return the warning for timestamps that cannot be parsed."""
    return f"times like {str(example)[:MAX_DISPLAYED_VALUE_LENGTH]!r} are not read; write them as YYYY-MM-DD"


def format_language_warning(example: object) -> str:
    """Return the warning for languages that are not language tags."""
    return f"languages like {str(example)[:MAX_DISPLAYED_VALUE_LENGTH]!r} are not read; write them as tags, such as en"


def build_missing_label_error(names: Sequence[str]) -> MissingColumnError:
    """Build the error for a file in which none of the fields `names` is a label."""
    score_remark = " ('score' counts votes here)" if find_field_name("score", names) else ""
    return MissingColumnError(
        f"found no label column among {format_names(names)}{score_remark}",
        hint=f"specify its name with {format_parameter('label_column')}",
    )


def _quote_name(name: str) -> str:
    return repr(name[:MAX_DISPLAYED_NAME_LENGTH])
