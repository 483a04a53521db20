"""Matching of terms and minus terms."""

import random

import pytest

import moodwire
from moodwire import Subjects
from moodwire.model.model import TEXT_BATCH_SIZE

MODEL = moodwire.load("starter-linear")
SUBJECTS = Subjects.parse(
    [
        "acme=acme,acme pro,-acme brick",
        "iphone",
        "coke=coca cola,-recipe",
        "airline=@united,#flyunited,@help.example.org",
        "att=AT&T",
        "cpp=C++",
        "café=café,寿司,🛴",
    ]
)


@pytest.mark.parametrize(
    ("text", "names"),
    [
        *((text, ["acme"]) for text in ("ACME", "my Acme’s lid", "(acme)", "$ACME", "<b>Acme</b>", "acme acme pro")),
        *((text, ["acme"]) for text in ("#acme", "#AcmeFail", "#acme_fail", "#acmepro", "#ACME_PRO")),
        *((text, ["acme"]) for text in ("@Acme", "RT @acme: hi", "@AcmePro", "@acme.bsky.social", "@acme@example.org")),
        *((text, []) for text in ("acmes", "pacme", "#acmefail", "@acme_fan", "@ann", "https://acme.com/acme", "")),
        *((text, []) for text in ("an Acme brick", "#AcmeBrick", "acme-brick", "The Acme Brick's roof")),
        ("Acme Brick is not Acme", ["acme"]),
        *((text, ["iphone"]) for text in ("#iPhone", "#iPhoneFail", "#NewIphone")),
        *((text, ["coke"]) for text in ("Coca Cola", "coca-cola", "#cocacola", "@coca_cola")),
        *((text, []) for text in ("coca", "coca leaf cola", "Coca Cola cake. The recipe:", "#recipe with Coca Cola")),
        *((text, ["airline"]) for text in ("@United", "#FlyUnited", "@help.example.org")),
        *((text, []) for text in ("united", "#united", "flyunited", "@help", "@help.other.org")),
        *((text, ["att"]) for text in ("at&t", "AT&amp;T", "@ATT")),
        ("I write C++", ["cpp"]),
        ("I write C #c", []),
        *((text, ["café"]) for text in ("CAFÉ", "#Café", "私は寿司が好き", "my 🛴")),
        ("iPhone, acme, iPhone, and an Acme recipe", ["iphone", "acme"]),
        ("flyunited".ljust(ord("#")), []),  # Its length prefix in the buffer equals "#".
    ],
)
def test_terms_match_complete_tokens_hashtags_and_handles(text, names):
    assert list(SUBJECTS.score(MODEL, text)) == names


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Diablo II is great", ["diablo ii"]),
        ("Diablo III's ending", ["diablo iii"]),
        ("#DiabloIII", ["diablo iii"]),
        ("two AA batteries", ["aa"]),
        ("two AAA batteries", []),
        ("an XXXL shirt", []),
        ("a shirt in XXL", ["shirt"]),
        ("a shirt in XXXL", []),
        ("Nestle\u0301 chocolate", ["nestlé"]),
        ("#Nestle\u0301", ["nestlé"]),
    ],
)
def test_term_matching_distinguishes_repeated_letters_and_normalizes_accents(text, expected):
    subjects = Subjects.parse(["diablo ii", "diablo iii", "aa", "shirt=xxl,-xxxl", "nestlé"])
    assert list(subjects.score(MODEL, text)) == expected


def test_no_term_spans_two_texts():
    texts = ["coca", "cola", "acme", "brick", "recipe", "coca cola"]
    assert [list(predictions) for predictions in SUBJECTS.score_batch(MODEL, texts)[1]] == [
        [],
        [],
        ["acme"],
        [],
        [],
        ["coke"],
    ]


def matches_by_linear_search(terms, words):
    def find_spans(term):
        length = len(term.split())
        return [(start, start + length) for start in range(len(words)) if words[start : start + length] == term.split()]

    included_terms = [term for term in terms if term[0] != "-"]
    minus_terms = [term[1:] for term in terms if term[0] == "-"]
    for term in minus_terms:
        if find_spans(term) and not any(f" {included} " in f" {term} " for included in included_terms):
            return False
    excluded_spans = [span for term in minus_terms for span in find_spans(term)]
    return any(
        not any(excluded_start <= start and end <= excluded_end for excluded_start, excluded_end in excluded_spans)
        for term in included_terms
        for start, end in find_spans(term)
    )


def test_overlapping_subjects_match_reference():
    generator = random.Random(0)
    vocabulary = ["red", "fox", "good", "bad", "box", "tea", "cup", "but", "and", "it", "sky"]
    terms = {}
    for index in range(40):
        subject_terms = sorted(
            {" ".join(generator.choices(vocabulary, k=generator.choice([1, 2, 2, 3]))) for _ in range(4)}
        )
        terms[f"s{index}"] = [
            subject_terms[0],
            *(generator.choice(["", "-"]) + term for term in subject_terms[1:]),
            f"-{subject_terms[0]} sky sky sky",
        ]
    texts = [generator.choices([*vocabulary, ".", ","], k=generator.randrange(12)) for _ in range(TEXT_BATCH_SIZE + 50)]
    subjects = Subjects(terms)
    scores, mentions = subjects.score_batch(MODEL, map(" ".join, texts))
    assert list(scores) == list(MODEL.score_batch(map(" ".join, texts)))
    for row in range(0, len(texts), 7):
        assert set(mentions[row]) == {
            name for name, subject_terms in terms.items() if matches_by_linear_search(subject_terms, texts[row])
        }
        assert mentions[row] == subjects.score(MODEL, " ".join(texts[row]))


def test_mentions_are_batch_independent():
    generator = random.Random(1)
    fragments = [*"#@_.,!-'\n\0é😡  ", "acme", "Acme", " but ", " it ", "than", "\ud800", "<b>"]
    texts = ["".join(generator.choices(fragments, k=generator.randrange(14))) for _ in range(1500)]
    predictions = list(SUBJECTS.score_batch(MODEL, texts)[1])
    assert predictions == [SUBJECTS.score(MODEL, text) for text in texts]
    assert sum(map(len, predictions)) > 200


def test_long_text_matches_all_subjects():
    names = [f"brand{index}" for index in range(2000)]
    text = " is here with ".join(names * 5) + ". " + "brand0 is awful. " * 5000
    predictions = Subjects.parse(names).score(MODEL, text)
    assert list(predictions) == names
    assert predictions["brand0"].label == "negative"
