"""A compiled Porter stemmer with NLTK's extensions. NLTK's takes longer per word than the time budget of a tweet."""

import numpy as np

from moodwire.jit.decorators import RecordArray, inline_kernel, kernel
from moodwire.text.baseline.cached_tokenizer import LINE_END, TOKEN_END, CodePointArray
from moodwire.text.characters import build_byte_mask

_RULE_DTYPE = np.dtype(
    [
        ("suffix", np.int64),  # Packed.
        ("suffix_mask", np.int64),  # Selects as many packed characters as `suffix` has.
        ("removed_length", np.int64),
        ("replacement", np.int64),  # Packed.
        ("replacement_length", np.int64),
        ("min_measure", np.int64),
    ],
    align=True,
)


def _pack_letters(letters: str) -> int:
    """Pack up to 8 ASCII characters into an integer, with the last in the lowest byte."""
    return int.from_bytes(letters.encode(), "big")


def _parse_rules(min_measure: int, rules: str) -> RecordArray:
    """Parse whitespace-separated rules into _RULE_DTYPE records.

    The rule `a|b>c` replaces the suffix `ab` with `ac` if the word without `b` has a measure of `min_measure` or more.
    `a|` and `>c` are optional.
    """
    records = np.zeros(len(rules.split()), _RULE_DTYPE)
    for record, rule in zip(records, rules.split(), strict=True):
        pattern, _, replacement = rule.partition(">")
        suffix = pattern.replace("|", "")
        record["suffix"] = _pack_letters(suffix)
        record["suffix_mask"] = _pack_letters("\x7f" * len(suffix))
        record["removed_length"] = len(pattern.rpartition("|")[2])
        record["replacement"] = _pack_letters(replacement)
        record["replacement_length"] = len(replacement)
        record["min_measure"] = min_measure
    return records


_IRREGULAR_FORMS = _parse_rules(0, """sky>sky skies>sky dying>die lying>lie tying>tie news>news innings>inning
    inning>inning outings>outing outing>outing cannings>canning canning>canning howe>howe proceed>proceed exceed>exceed
    succeed>succeed""")  # fmt: skip
_STEP_1A_RULES = _parse_rules(0, "sses>ss ies>i ss>ss s")
_STEP_2_RULES = _parse_rules(1, """ational>ate tional>tion enci>ence anci>ance izer>ize bli>ble alli>al entli>ent eli>e
    ousli>ous ization>ize ation>ate ator>ate alism>al iveness>ive fulness>ful ousness>ous aliti>al iviti>ive
    biliti>ble fulli>ful l|ogi>og""")  # fmt: skip
_STEP_3_RULES = _parse_rules(1, "icate>ic ative alize>al iciti>ic ical>ic ful ness")
_STEP_4_RULES = _parse_rules(
    2, "al ance ence er ic able ible ant ement ment ent s|ion t|ion ou ism ate iti ous ive ize"
)

_IES, _IED, _EED, _ED, _ING, _ALLI, _LL = map(_pack_letters, ("ies", "ied", "eed", "ed", "ing", "alli", "ll"))
_SUFFIXES_RESTORING_E = tuple(map(_pack_letters, ("at", "bl", "iz")))
_LETTER_E, _LETTER_I, _LETTER_Y = b"eiy"
_IS_VOWEL = build_byte_mask("aeiou")
_STAYS_DOUBLED = build_byte_mask("lsz")
_NEVER_ENDS_SHORT_SYLLABLE = build_byte_mask("wxy")
_NON_ASCII = 0x7F  # Higher code points are clamped to this value, which is a consonant.


@kernel
def stem_words(lines: CodePointArray) -> CodePointArray:
    """Stem each lowercase token in `lines` that has over two characters. No stem is longer than its token."""
    output = np.empty(len(lines), np.int32)
    token_start = output_length = 0
    for code_point in lines:
        if code_point in (TOKEN_END, LINE_END):
            if output_length - token_start > 2:
                output_length = token_start + _stem_word(output[token_start:], output_length - token_start)
            token_start = output_length + 1
        output[output_length] = code_point
        output_length += 1
    return output[:output_length]


@inline_kernel
def _stem_word(word: CodePointArray, length: int) -> int:
    """Stem `word[:length]` in place, and return the stem's length."""
    suffix = _pack_suffix(word, length)
    for index in range(len(_IRREGULAR_FORMS)):
        rule = _IRREGULAR_FORMS[index]
        if suffix == rule["suffix"] and length == rule["removed_length"]:
            return _write_letters(word, 0, rule["replacement"], rule["replacement_length"])
    length = 3 if length == 4 and suffix & 0xFFFFFF == _IES else _apply_rules(word, length, _STEP_1A_RULES)
    length = _remove_ed_or_ing(word, length)
    if length > 2 and word[length - 1] == _LETTER_Y and _measure_word(word, length - 1)[1] & 1 == 0:
        word[length - 1] = _LETTER_I
    for _ in range(1 + (_pack_suffix(word, length) & 0xFFFFFFFF == _ALLI)):  # NLTK repeats step 2 after "alli".
        length = _apply_rules(word, length, _STEP_2_RULES)
    length = _apply_rules(word, length, _STEP_3_RULES)
    length = _apply_rules(word, length, _STEP_4_RULES)
    if word[length - 1] == _LETTER_E and _measure_word(word, length - 1)[0] > _ends_short_syllable(word, length - 1):
        length -= 1
    if _pack_suffix(word, length) & 0xFFFF == _LL and _measure_word(word, length - 1)[0] > 1:
        length -= 1
    return length


@inline_kernel
def _remove_ed_or_ing(word: CodePointArray, length: int) -> int:
    """Apply Porter's step 1b, and return the new length."""
    suffix = _pack_suffix(word, length) & 0xFFFFFF
    if suffix == _IED:
        return 3 if length == 4 else length - 2
    if suffix == _EED:
        return length - (_measure_word(word, length - 3)[0] > 0)
    if suffix != _ING and suffix & 0xFFFF != _ED:
        return length
    stem_length = length - 2 - (suffix == _ING)
    measure, vowel_bits = _measure_word(word, stem_length)
    if measure == 0 and vowel_bits == 0:
        return length
    if stem_length > 1 and word[stem_length - 1] == word[stem_length - 2] and vowel_bits & 1 == 0:
        return stem_length - (not _STAYS_DOUBLED[min(word[stem_length - 1], _NON_ASCII)])
    stem_suffix = _pack_suffix(word, stem_length) & 0xFFFF
    if stem_suffix in _SUFFIXES_RESTORING_E or (measure == 1 and _ends_short_syllable(word, stem_length)):
        return _write_letters(word, stem_length, _LETTER_E, 1)
    return stem_length


@inline_kernel
def _apply_rules(word: CodePointArray, length: int, rules: RecordArray) -> int:
    """Apply the first rule whose suffix matches, if the stem has its minimum measure. Return the new length."""
    suffix = _pack_suffix(word, length)
    for index in range(len(rules)):
        rule = rules[index]
        if suffix & rule["suffix_mask"] == rule["suffix"]:
            stem_length = length - rule["removed_length"]
            if _measure_word(word, stem_length)[0] < rule["min_measure"]:
                return length
            return _write_letters(word, stem_length, rule["replacement"], rule["replacement_length"])
    return length


@inline_kernel
def _measure_word(word: CodePointArray, length: int) -> tuple[int, int]:
    """Return Porter's measure (the number of vowel-consonant pairs) and a vowel bitmask, last letter lowest."""
    measure = vowel_bits = 0
    for index in range(length):
        if word[index] == _LETTER_Y:
            is_vowel = index > 0 and vowel_bits & 1 == 0
        else:
            is_vowel = _IS_VOWEL[min(word[index], _NON_ASCII)]
        measure += vowel_bits & 1 > is_vowel
        vowel_bits = vowel_bits << 1 | is_vowel
    return measure, vowel_bits


@inline_kernel
def _ends_short_syllable(word: CodePointArray, length: int) -> bool:
    """Return whether `word[:length]` ends in consonant-vowel-consonant ("hop"), or is vowel-consonant ("at")."""
    vowel_bits = _measure_word(word, length)[1]
    return vowel_bits & 0b111 == 0b010 and (
        length == 2 or not _NEVER_ENDS_SHORT_SYLLABLE[min(word[length - 1], _NON_ASCII)]
    )


@inline_kernel
def _pack_suffix(word: CodePointArray, length: int) -> int:
    """Pack the last 8 characters of `word[:length]` as `_pack_letters` does."""
    suffix = 0
    for index in range(max(length - 8, 0), length):
        suffix = suffix << 8 | min(word[index], _NON_ASCII)
    return suffix


@inline_kernel
def _write_letters(word: CodePointArray, offset: int, packed_letters: int, letter_count: int) -> int:
    """Unpack `letter_count` letters to `word[offset:]`, and return the offset after them."""
    for index in range(letter_count):
        word[offset + index] = packed_letters >> 8 * (letter_count - 1 - index) & 0xFF
    return offset + letter_count
