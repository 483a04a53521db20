"""Finds the phrases that are significantly more frequent in some posts than in reference posts."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

from moodwire.model import Model
from moodwire.summary.terms import Term, TermRole, extract_terms

MAX_PHRASES = 8
_MAX_CANDIDATES = 200
_MAX_PHRASE_WORDS = 3
_MIN_POST_COUNT = 3
# The G-test's critical values at 1% and 0.01%. A rising phrase is news, so a false one costs more.
_MIN_COMPLAINT_G_STATISTIC = 6.63
_MIN_RISING_G_STATISTIC = 15.14
_MIN_COMPLAINT_FREQUENCY_RATIO = 3
_MIN_RISING_FREQUENCY_RATIO = 2
_MAX_JACCARD_SIMILARITY = 0.6  # Two phrases whose sets of posts are more similar describe the same topic.
_MAX_PHRASES_PER_TOPIC = 2
# A word that scores below this on its own expresses sentiment but rarely a topic, so few such phrases are returned.
_SENTIMENT_WORD_SCORE = -0.7
_MAX_SENTIMENT_PHRASES = 2

type _Stems = tuple[str, ...]
type _Terms = tuple[Term, ...]


@dataclass(frozen=True, kw_only=True)
class Phrase:
    """A phrase in its commonest inflection, with the fractions of the posts and of the reference posts that have it."""

    text: str
    ratio: float
    reference_ratio: float


def find_rising_phrases(
    texts: Iterable[str], baseline_texts: Iterable[str], subject: str | None = None
) -> list[Phrase]:
    """Return up to MAX_PHRASES phrases that are much more frequent in `texts`, in descending order of significance.

    Copies of a text count once, so that one viral post does not form a topic. The words of `subject` are excluded.
    """
    phrases = _iter_phrases(texts, baseline_texts, subject, _MIN_RISING_FREQUENCY_RATIO, _MIN_RISING_G_STATISTIC)
    return [phrase for phrase, _ in islice(phrases, MAX_PHRASES)]


def find_complaint_phrases(
    complaints: Iterable[str], others: Iterable[str], model: Model, subject: str | None = None
) -> list[Phrase]:
    """Return the phrases of `complaints` against `others`, as `find_rising_phrases` does.

    `model` identifies the words that only express sentiment.
    """
    selected: list[Phrase] = []
    sentiment_phrase_count = 0
    candidates = _iter_phrases(complaints, others, subject, _MIN_COMPLAINT_FREQUENCY_RATIO, _MIN_COMPLAINT_G_STATISTIC)
    for phrase, content_words in candidates:
        is_sentiment = any((item.score or 0) < _SENTIMENT_WORD_SCORE for item in model.score_batch(content_words))
        sentiment_phrase_count += is_sentiment
        if not is_sentiment or sentiment_phrase_count <= _MAX_SENTIMENT_PHRASES:
            selected.append(phrase)
        if len(selected) == MAX_PHRASES:
            break
    return selected


def _iter_phrases(
    texts: Iterable[str],
    reference_texts: Iterable[str],
    subject: str | None,
    min_frequency_ratio: float,
    min_g_statistic: float,
) -> Iterator[tuple[Phrase, list[str]]]:
    """Yield the significant phrases that share no content word, each with its content words."""
    posts, reference_posts, subject_words = _extract_distinct_posts(list(texts), list(reference_texts), subject or "")
    if not posts or not reference_posts:
        return
    occurrences: dict[_Stems, dict[int, _Terms]] = defaultdict(dict)  # By phrase and post index.
    for index, terms in enumerate(posts):
        for stems, ngram in _iter_ngrams(terms, subject_words):
            occurrences[stems][index] = ngram
    occurrences = {stems: by_post for stems, by_post in occurrences.items() if len(by_post) >= _MIN_POST_COUNT}
    reference_counts = Counter[_Stems]()
    for terms in reference_posts:
        reference_counts.update({stems for stems, _ in _iter_ngrams(terms, subject_words) if stems in occurrences})
    g_statistics = {
        stems: _compute_g_statistic(len(by_post), len(posts), reference_counts[stems], len(reference_posts))
        for stems, by_post in occurrences.items()
        if len(by_post) / len(posts) >= min_frequency_ratio * reference_counts[stems] / len(reference_posts)
    }
    # Among n tested phrases, fewer than one is expected to exceed 2 ln n by chance.
    min_g_statistic = max(min_g_statistic, 2 * math.log(len(occurrences) or 1))
    significant = [stems for stems, statistic in g_statistics.items() if statistic >= min_g_statistic]
    candidates = sorted(significant, key=lambda stems: (-g_statistics[stems], stems))[:_MAX_CANDIDATES]
    post_sets = {stems: set(occurrences[stems]) for stems in candidates}

    selected: list[_Stems] = []
    used_stems: set[str] = set()
    for candidate in candidates:
        stems = _expand_phrase(candidate, post_sets)
        terms = min(Counter(occurrences[stems].values()).items(), key=lambda item: (-item[1], item[0]))[0]
        content_terms = [term for term in terms if term.role is TermRole.CONTENT]
        similar_count = sum(_are_similar_sets(post_sets[stems], post_sets[earlier]) for earlier in selected)
        if similar_count >= _MAX_PHRASES_PER_TOPIC or any(term.stem in used_stems for term in content_terms):
            continue
        selected.append(stems)
        used_stems.update(term.stem for term in content_terms)
        phrase = Phrase(
            text=" ".join(term.word for term in terms),
            ratio=len(post_sets[stems]) / len(posts),
            reference_ratio=reference_counts[stems] / len(reference_posts),
        )
        yield phrase, [term.word for term in content_terms]


def _extract_distinct_posts(
    texts: list[str], reference_texts: list[str], subject: str
) -> tuple[list[_Terms], list[_Terms], set[str]]:
    """Return the terms of both lists' distinct posts, and the words of `subject`.

    Posts that differ only in links, handles, punctuation, stop words or inflection are copies.
    """
    *posts, subject_terms = extract_terms([*texts, *reference_texts, subject.lstrip("@")])

    def remove_copies(posts: list[_Terms]) -> list[_Terms]:
        keys = (tuple([term.stem for term in terms if term.role > TermRole.STOP_WORD]) for terms in posts)
        return list(dict(zip(keys, posts, strict=True)).values())

    subject_words = {form for term in subject_terms for form in (term.word, term.stem)}
    return remove_copies(posts[: len(texts)]), remove_copies(posts[len(texts) :]), subject_words


def _iter_ngrams(terms: _Terms, subject_words: set[str]) -> Iterator[tuple[_Stems, _Terms]]:
    """Yield the n-grams that end with a content word, start with one or with a modifier, and omit the subject."""
    for start, first_term in enumerate(terms):
        if first_term.role <= TermRole.STOP_WORD:
            continue
        stems: _Stems = ()
        for word, stem, role in terms[start : start + _MAX_PHRASE_WORDS]:
            if role is TermRole.BOUNDARY or (role is TermRole.CONTENT and not subject_words.isdisjoint((word, stem))):
                break
            stems += (stem,)
            if role is TermRole.CONTENT:
                yield stems, terms[start : start + len(stems)]


def _expand_phrase(stems: _Stems, post_sets: dict[_Stems, set[int]]) -> _Stems:
    """Return the longest extension of `stems` in over half of its posts, such as "battery drains" for "battery"."""
    post_count = len(post_sets[stems])
    extensions = [
        other for other, posts in post_sets.items() if 2 * len(posts) > post_count and _contains_stems(other, stems)
    ]
    return max(extensions, key=len)


def _are_similar_sets(first: set[int], second: set[int]) -> bool:
    return len(first & second) > _MAX_JACCARD_SIMILARITY * len(first | second)


def _contains_stems(phrase: _Stems, stems: _Stems) -> bool:
    return any(phrase[start : start + len(stems)] == stems for start in range(len(phrase)))


def _compute_g_statistic(count: int, total: int, other_count: int, other_total: int) -> float:
    """Return the G statistic for the proportions `count / total` and `other_count / other_total`."""
    pooled_ratio = (count + other_count) / (total + other_total)
    cells = [
        (count, total * pooled_ratio),
        (other_count, other_total * pooled_ratio),
        (total - count, total * (1 - pooled_ratio)),
        (other_total - other_count, other_total * (1 - pooled_ratio)),
    ]
    return 2 * sum(observed * math.log(observed / expected) for observed, expected in cells if observed)
