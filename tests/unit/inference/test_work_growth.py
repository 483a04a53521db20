"""Complexity on repetitive input, measured in executed Python lines, which unlike time are deterministic."""

import random
import re
import sys
from itertools import permutations
from types import FunctionType

import numpy as np
import pytest
from nltk import redos

from moodwire.model import language_detection
from moodwire.parsing import framing, markup
from moodwire.parsing.json_scanner import text_writer
from moodwire.subjects import occurrences
from moodwire.subjects.term_index import TermIndex, find_term_matches
from moodwire.text.baseline.tweet_tokenizer import build_tweet_tokenizer
from moodwire.text.scanner import tokenize_texts


def count_executed_lines(function, *arguments):
    line_count = 0

    def trace_line(frame, event, argument):
        nonlocal line_count
        line_count += event == "line"
        return trace_line

    previous_tracer = sys.gettrace()
    sys.settrace(trace_line)
    try:
        function(*arguments)
    finally:
        sys.settrace(previous_tracer)
    return line_count


def interpret_kernel(module, name, **stubs):
    """Return the kernel `name` as plain Python, as are the kernels that it calls, unless `stubs` replaces them."""
    namespace = dict(vars(module))
    for key, value in vars(module).items():
        if function := getattr(value, "py_func", None):
            is_local = function.__module__ == module.__name__
            namespace[key] = FunctionType(function.__code__, namespace) if is_local else function
    namespace |= stubs
    return namespace[name]


def test_entity_resolution_is_linear_in_ampersand_count():
    def count_lines(ampersand_count):
        text = np.frombuffer(bytearray(b"a" + b"&" * ampersand_count), np.uint8)
        return count_executed_lines(interpret_kernel(text_writer, "_resolve_entities"), text, 0, len(text))

    assert count_lines(400) < 2.1 * count_lines(200)


def test_shared_exclusion_term_is_processed_once_per_text():
    subject_count = 200
    term_index = TermIndex.from_terms([[f"brand{index}", "-spam"] for index in range(subject_count)])
    resolve_matches = interpret_kernel(occurrences, "_resolve_matches")

    def count_lines(hit_count):
        tokens = tokenize_texts(["spam " * hit_count])
        return count_executed_lines(resolve_matches, term_index, find_term_matches(tokens, term_index), subject_count)

    assert count_lines(101) - count_lines(1) < 100 * subject_count


@pytest.mark.parametrize(
    ("function", "unit"),
    [
        (markup.unescape_entities, "&#9;&lt;"),
        (framing.repair_json, rb"\n\ud83d\\"),
        (framing.repair_json, b'"a",1.5e3,'),
    ],
)
def test_repeated_token_needs_no_python_call_per_occurrence(function, unit):
    assert count_executed_lines(function, unit * 1000) < 1000


def repair_token_by_token(value):
    """Implement the reference for `framing.repair_json`."""

    def replace_non_finite(token):
        return b"null" if token[1] or (token[2] and abs(float(token[2])) == float("inf")) else token[0]

    escape = rb"(?i)\\(?:ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(ud[89a-f][0-9a-f]{2})|.)"
    token = rb'"(?:[^"\\]++|\\.)*+"?|(NaN|-?Infinity)|(-?[0-9]++(?:\.[0-9]++)?(?:[eE][-+]?[0-9]++)?)'
    value = re.sub(escape, lambda match: rb"\ufffd" if match[1] else match[0], value)
    return re.sub(token, replace_non_finite, value)


def test_repair_matches_reference():
    fragments = [*(bytes([byte]) for byte in b'\\\\"" \n,-+.eE19NI\xff'), b"NaN", b"Infinity", b"e99", b"e999"]
    fragments += [rb"\ud83d", rb"\uDE0D", rb"\u00e9", b"ud83d", b"9" * 199, b"9" * 110]
    generator = random.Random(0)
    for _ in range(5000):
        value = b"".join(generator.choices(fragments, k=generator.randrange(12)))
        assert framing.repair_json(value) == repair_token_by_token(value)


def test_tweet_tokenizer_ignores_nltk_timeout(monkeypatch):
    """The chunk length bounds the pattern's work, and a TimeoutError would stop the worker."""
    text = "a.b-" * 29 + "<3"
    expected_tokens = build_tweet_tokenizer([]).get_feature_names(text)
    monkeypatch.setattr(redos, "DEFAULT_TIMEOUT", 1e-9)
    assert build_tweet_tokenizer([]).get_feature_names(text) == expected_tokens


def test_language_evidence_is_looked_up_once_per_repeated_word():
    detector = widen_integers(language_detection.build_language_detector(("en",)))
    flag_languages = interpret_kernel(
        language_detection, "flag_unsupported_languages", _is_clearly_supported=lambda *_: False
    )

    def count_lines(word_count):
        return count_executed_lines(
            flag_languages, tokenize_texts(["de " * word_count]), detector, np.zeros(1, np.int64)
        )

    assert count_lines(400) - count_lines(300) < 100 * 50


def widen_integers(detector):
    """Compiled arithmetic is 64 bits wide, whereas NumPy's scalars keep their array's width."""
    frequencies = language_detection.WordFrequencies(*(array.astype(np.int64) for array in detector.frequencies))
    return detector._replace(frequencies=frequencies)


def test_counted_language_evidence_equals_sum_over_words():
    codes, frequencies = language_detection.load_frequencies()
    detector = widen_integers(language_detection.build_language_detector(("en",)))
    words = ["de", "la", "the", "a", "und", "Paris", "zq", *map("".join, permutations("aeinst", 3))]
    tokens = tokenize_texts([" ".join(random.Random(0).choices(words, k=1000))])
    evidence = np.zeros(len(codes), np.int64)
    counters = np.zeros(language_detection._COUNTER_CACHE_SIZE, language_detection._COUNTER_DTYPE)
    add_evidence = interpret_kernel(language_detection, "_add_range_evidence")
    add_evidence(tokens, 0, 1000, False, detector.frequencies, detector.is_supported, evidence, counters)
    expected = language_detection.compute_language_evidence(tokens, frequencies, len(codes))[0]
    assert evidence.tolist() == expected.tolist()
    assert not counters["count"].any()
