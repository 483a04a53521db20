import numba
import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st

from moodwire.jit import utf8

combine_surrogates = numba.njit(utf8.combine_surrogates)
decode_code_point = numba.njit(utf8.decode_code_point)
skip_multibyte_sequence = numba.njit(utf8.skip_multibyte_sequence)
write_code_point = numba.njit(utf8.write_code_point)


@given(st.characters(codec="utf-8"))
def test_encoding_and_decoding_match_python(character):
    expected = character.encode()
    data = np.zeros(4, np.uint8)
    end = write_code_point(data, 0, ord(character))
    assert data[:end].tobytes() == expected
    assert decode_code_point(data, 0, end) == (ord(character), end)


@given(st.lists(st.integers(0x80, 0xFF), min_size=1, max_size=4))
@example([0xC0, 0x80])  # Overlong.
@example([0xED, 0xA0, 0x80])  # A surrogate.
@example([0xF4, 0x8F, 0xBF, 0xBF])  # U+10FFFF.
@example([0xF4, 0x90, 0x80, 0x80])
def test_validation_matches_python(byte_values):
    character = bytes(byte_values).decode(errors="surrogateescape")[0]
    is_invalid = 0xDC80 <= ord(character) <= 0xDCFF
    expected = len(byte_values) + 1 if is_invalid else len(character.encode())
    assert skip_multibyte_sequence(np.array(byte_values, np.uint8), 0, len(byte_values)) == expected


def test_surrogate_pair_is_combined():
    assert combine_surrogates(0xD83D, 0xDE0D) == ord("😍")
