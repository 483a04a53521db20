"""Text normalization: recovers what the author wrote, ahead of the `ngram-3` tokenizer and of every transformer.

Clean text, and text that is entirely mojibake, never leaves compiled code.
"""

from collections.abc import Sequence

import numpy as np

from moodwire.jit.columns import BinaryColumn, StringColumn
from moodwire.text import prefilter, repairs
from moodwire.text.hashtags import load_word_trie
from moodwire.text.mojibake import repair_partial_mojibake
from moodwire.text.scanner import to_text_column

_MAX_PASSES = 4  # A repair can reveal another, as in escapes of mojibake or of styled letters.

_REPAIRS = (
    (prefilter.ESCAPES, repairs.decode_escapes),
    (prefilter.STYLED_LETTERS, repairs.replace_styled_letters),
    (prefilter.COMBINING_MARKS, repairs.compose_accents),
    (prefilter.SHORTCODES, repairs.replace_shortcodes),
    (prefilter.BBCODE, repairs.strip_bbcode),
    (prefilter.QUOTES, repairs.remove_quotes),
    (prefilter.CHECKBOXES, repairs.remove_unticked_options),
)


def normalize_texts(texts: Sequence[str]) -> StringColumn:
    """Return the normalized `texts`. A text's result does not depend on the others.

    >>> normalize_texts(["Didnâ€™t [b]like[/b] it :thumbsdown: #neveragain"])[0].split()
    ['Didn’t', 'like', 'it', '👎', '#never', 'again']
    """
    return StringColumn(_normalize_column(to_text_column(texts), _MAX_PASSES))


def _normalize_column(source: BinaryColumn, remaining_passes: int) -> BinaryColumn:
    column, unsplit_column, flags = prefilter.prefilter_texts(source, load_word_trie())
    rows = flags.nonzero()[0]
    if not (len(rows) and remaining_passes):
        return column
    repaired_by_row = {
        row: repaired
        for row, text, text_flags in zip(
            rows.tolist(), StringColumn(unsplit_column.take_rows(rows)), flags[rows].tolist(), strict=True
        )
        if (repaired := _repair_text(text, text_flags)) != text
    }
    if not repaired_by_row:
        return column
    repaired_column = _normalize_column(BinaryColumn.from_items(list(repaired_by_row.values())), remaining_passes - 1)
    return column.replace_rows(np.fromiter(repaired_by_row, np.int64), repaired_column)


def _repair_text(text: str, flags: int) -> str:
    if flags & prefilter.MOJIBAKE:
        repaired = repair_partial_mojibake(text)
        if repaired != text:
            return repaired  # The other flags describe the garbled text, so the next pass replaces them.
    for flag, repair in _REPAIRS:
        if flags & flag:
            text = repair(text)
    return text
