"""Reversible encodings of cells: binary values as strings, and the escape of spreadsheet formulas in CSV."""

import re
from collections.abc import Sequence

# `writers.py` prefixes FORMULA_ESCAPE to each CSV cell that matches FORMULA_PATTERN but not SIGNED_NUMBER_PATTERN, so
# that a spreadsheet does not evaluate it. Both Polars and `re` evaluate these patterns, so they use no lookaround.
FORMULA_ESCAPE = "'"
FORMULA_PATTERN = r"^(?:\s*[=+\-@]|[\t\r])"
SIGNED_NUMBER_PATTERN = r"^[+-][0-9][0-9.,]*(?:[eE][+-]?[0-9]+)?$"

_HEX_PREFIX = "0x"
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]")


def format_binary(cell: bytes) -> str:
    r"""Return `cell` as text if it is printable UTF-8, and otherwise as hexadecimal. The mapping is injective.

    >>> format_binary(b"tea"), format_binary(b"\xff"), format_binary(b"0x")
    ('tea', '0xff', '0x3078')
    """
    try:
        text = cell.decode()
    except UnicodeDecodeError:
        return _HEX_PREFIX + cell.hex()
    return _HEX_PREFIX + cell.hex() if text.startswith(_HEX_PREFIX) or _CONTROL_CHARACTER.search(text) else text


def decode_binary_text(formatted: str) -> str:
    """Return the text of a cell that `format_binary` formatted, with U+FFFD for each invalid byte."""
    if not formatted.startswith(_HEX_PREFIX):
        return formatted
    return bytes.fromhex(formatted.removeprefix(_HEX_PREFIX)).decode(errors="replace")


def unescape_cells(cells: Sequence[str]) -> list[str]:
    """Remove the formula escape from the cells that a writer would have escaped.

    >>> unescape_cells(["'@ann", "'tis", "'-2.5"])
    ['@ann', "'tis", "'-2.5"]
    """
    return [cell[1:] if cell.startswith(FORMULA_ESCAPE) and _needs_escape(cell[1:]) else cell for cell in cells]


def _needs_escape(cell: str) -> bool:
    return bool(re.match(FORMULA_PATTERN, cell)) and not re.match(SIGNED_NUMBER_PATTERN, cell)
