"""Parses subject definitions: `NAME=term,two words,-not this` in an option or a file, or the rows of a CSV table."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from moodwire.errors import ConfigurationError, InputError
from moodwire.files.charset import read_text

type SubjectDefinition = tuple[str, list[str]]  # The name and the terms.

MAX_SUBJECTS = 10_000
MAX_TERMS = 100_000
MAX_FILE_BYTES = 16 << 20
MAX_FILE_LINES = 200_000

_SYNTAX = "NAME=term,two words,-not this"
_QUOTES = "\"'“”‘’"
_SEPARATORS = ",;\t|"
_SEPARATOR_PATTERN = re.compile(f"[{_SEPARATORS}\n]")
_NAME_END_PATTERN = re.compile(r"=|:(?:\s|$)")
_TERM_PATTERN = re.compile(rf"[^{_SEPARATORS}\s][^{_SEPARATORS}\n]*")
_LINE_END_PATTERN = re.compile("\r\n|[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]")  # The boundaries of `str.splitlines`.
_COMMENT_PATTERN = re.compile(r"(?:^\s*#|\s#\s).*")
_NAME_HEADER_PATTERN = re.compile(r"\b(?:subject|name|brand|product|aspect|topic)s?(?![a-z])", re.I)
_TERMS_HEADER_PATTERN = re.compile(r"\b(?:terms?|keywords?|alias(?:es)?|synonyms?)(?![a-z])", re.I)
_EXCLUSION_HEADER_PATTERN = re.compile(r"\b(?:exclu|minus|negative|not\b|except)", re.I)
_SINGLE_COLUMN_HEADERS = ("name", "names", "subject", "subjects")


def parse_definition(line: str) -> SubjectDefinition:
    """Return the name and the terms in one definition.

    >>> parse_definition('acme = acme, "acme pro", -acme brick'), parse_definition("battery")
    (('acme', ['acme', 'acme pro', '-acme brick']), ('battery', []))
    """
    name, *term_lists = line.split("=", 1) if "=" in line else _NAME_END_PATTERN.split(line, 1)
    if not term_lists:
        name = name.strip(_SEPARATORS + " ")
        if _SEPARATOR_PATTERN.search(name):
            raise ConfigurationError(
                f"{name[:80]!r} may be one subject or several; define each separately, as {_SYNTAX}"
            )
    return _remove_quotes(name), _split_terms(term_lists)


def read_definitions(path: Path) -> Iterator[SubjectDefinition]:
    """Read a file with one definition per line, or a CSV table. Parsing is lazy, so the caller can stop at a limit."""
    lines = _LINE_END_PATTERN.split(read_text(path, max_bytes=MAX_FILE_BYTES), maxsplit=MAX_FILE_LINES)
    if len(lines) > MAX_FILE_LINES and lines[-1]:
        raise InputError(f"{path} has more than {MAX_FILE_LINES:,} lines, the limit for a subjects file")
    for index, line in enumerate(lines):
        if "=" not in line and not _COMMENT_PATTERN.match(line) and (separator := _SEPARATOR_PATTERN.search(line)):
            headers = line.split(separator[0])
            if _find_name_column(headers) is not None and any(map(_TERMS_HEADER_PATTERN.search, headers)):
                return _parse_table(path, lines[index:], separator[0])
    return _parse_lines(path, lines)


def _parse_lines(path: Path, lines: list[str]) -> Iterator[SubjectDefinition]:
    """Parse one definition per line, skipping comments and a single-column header."""
    is_first_definition = True
    for line_number, line in enumerate(map(str.strip, lines), 1):
        try:
            _check_line_syntax(line)
            if definition := _COMMENT_PATTERN.sub("", line).strip(_SEPARATORS + " "):
                definition = _remove_quotes(definition)  # A spreadsheet quotes a line that contains commas.
                if not (is_first_definition and definition.lower() in _SINGLE_COLUMN_HEADERS):
                    yield parse_definition(definition)
                is_first_definition = False
        except ConfigurationError as error:
            raise InputError(f"{path}, line {line_number:,}: {error}") from None


def _check_line_syntax(line: str) -> None:
    """Reject a line that could be a comment or a hashtag, or that belongs to another format, such as JSON or YAML."""
    if re.fullmatch(r"#\w+", line):
        raise ConfigurationError(f"write '# {line[1:]}' for a comment, or '{line[1:]}={line}' for the hashtag")
    if line.startswith(("{", "[", "-", "<", "`")) or "\0" in line:
        raise ConfigurationError(
            f"expected one subject per line, as {_SYNTAX}, or a CSV table with the header 'name,terms'"
        )


def _find_name_column(headers: list[str]) -> int | None:
    for column, header in enumerate(headers):
        if _NAME_HEADER_PATTERN.search(header) and not _TERMS_HEADER_PATTERN.search(header):
            return column
    return None


def _parse_table(path: Path, lines: list[str], separator: str) -> Iterator[SubjectDefinition]:
    """Parse a CSV table. Terms come from the columns whose header is empty or matches _TERMS_HEADER_PATTERN."""
    try:
        headers, *rows = csv.reader((f"{line}\n" for line in lines), delimiter=separator, skipinitialspace=True)
    except csv.Error as error:
        raise InputError(f"{path}: a row has invalid quoting ({error})") from None
    name_column = _find_name_column(headers) or 0
    exclusion_columns = {column for column, header in enumerate(headers) if _EXCLUSION_HEADER_PATTERN.search(header)}
    non_term_columns = exclusion_columns | {
        column for column, header in enumerate(headers) if header.strip() and not _TERMS_HEADER_PATTERN.search(header)
    }
    for row in rows:
        if "".join(row).strip() and row != headers and not row[0].startswith("# "):
            name = row[name_column].strip() if name_column < len(row) else ""
            terms = _split_terms(cell for column, cell in enumerate(row) if column not in non_term_columns)
            exclusions = _split_terms(cell for column, cell in enumerate(row) if column in exclusion_columns)
            yield name, terms + [f"-{term.removeprefix('-')}" for term in exclusions]


def _split_terms(cells: Iterable[str]) -> list[str]:
    """Return the terms in `cells`, up to MAX_TERMS + 1, which is enough for the caller to reject them."""
    terms = (match[0] for cell in cells for match in _TERM_PATTERN.finditer(cell.strip().strip("[]")))
    return list(islice(filter(None, map(_remove_quotes, terms)), MAX_TERMS + 1))


def _remove_quotes(text: str) -> str:
    """Strip enclosing quotes, also after a minus sign, which a word processor may have converted to a dash."""
    text = text.strip()
    if text.startswith(("-", "–", "—", "−")):
        return "-" + text[1:].strip(_QUOTES + " ")
    is_quoted = len(text) > 1 and text[0] in _QUOTES and text[-1] in _QUOTES and text[0] not in text[1:-1]
    return _remove_quotes(text[1:-1]) if is_quoted and text[1] not in _QUOTES else text
