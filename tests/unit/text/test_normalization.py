import json
import random
import re
import unicodedata
from pathlib import Path

import numpy as np
import pytest

import moodwire
from moodwire.jit.columns import StringColumn
from moodwire.model import Model, artifact
from moodwire.text import prefilter, repairs
from moodwire.text.hashtags import MAX_LETTERS, WORD_SEPARATOR, load_word_trie
from moodwire.text.normalization import normalize_texts
from moodwire.text.scanner import to_text_column
from moodwire.transformer.classifier import MAX_CHARACTERS, preprocess_text
from moodwire_trainer.overrides import apply_word_overrides
from tests.support.encoders import build_contextual_model

SEPARATOR = chr(WORD_SEPARATOR)
EXPORT_PATHS = sorted(Path(__file__).with_name("exports").iterdir())
CLEAN_TEXTS = [
    "RT @ann: so good 😍👍🏽❤️… https://t.co/a#neveragain at 10:30:15 #BestDayEver #therapist",
    "¡Qué día! ¿Está allí…» El niño dijo: «sí»",
    "« C’est l’été\xa0» à l’école, déjà…” Ça coûte 5\xa0€",
    "„Viel Spaß“ – schöne Grüße, ÄRGER… Spaß…",
    "Não, IRMÃ! AMANHÃ é ótimo, coração",
    "Perché è così? CAFFÈ, più…",
    "Её всё устраивает, слов…» Ві",
    "الخدمة سيئة جدا، 日本語です ℹ️ 🅰️ ™ ½",
    "a < b, [sic] [i think] <3 :) :-( >:( rating:bad",
    "> only a quote",
    "",
]


def normalize(text):
    return normalize_texts([text])[0]


def get_flags(texts):
    return prefilter.prefilter_texts(to_text_column(texts), load_word_trie()).flags.tolist()


def garble(text, code_page):
    return "".join(bytes([byte]).decode(code_page, "ignore") or chr(byte) for byte in text.encode())


def replace_tokenizer(model, name):
    tokenizer = model.card.tokenizer.model_copy(update={"name": name})
    return model.replace_card(model.card.model_copy(update={"tokenizer": tokenizer}))


@pytest.fixture(params=["linear", "contextual"], scope="module")
def model(request):
    contextual = build_contextual_model()
    card = contextual.card.model_copy(update={"encoder": None})
    linear = Model(card, contextual.keys, contextual.weights, contextual.counts)
    return linear if request.param == "linear" else contextual


@pytest.mark.parametrize("path", EXPORT_PATHS, ids=lambda path: path.stem)
def test_starter_labels_exported_texts(path):
    content = path.read_text("utf-8")
    rows = json.loads(content) if path.suffix == ".json" else list(map(json.loads, content.splitlines()))
    predictions = moodwire.load().score_batch([row.get("text") or row["content"] for row in rows])
    assert [prediction.label for prediction in predictions] == [row["expected"] for row in rows]


def test_clean_texts_are_unchanged_and_not_flagged():
    assert list(normalize_texts(CLEAN_TEXTS)) == CLEAN_TEXTS
    assert get_flags(CLEAN_TEXTS) == [0] * len(CLEAN_TEXTS)


@pytest.mark.parametrize("code_page", ["latin-1", *(f"cp{page}" for page in range(1250, 1259))])
def test_mojibake_is_repaired(code_page):
    texts = ["Wouldn’t go 😍", "É péssimo, não é", "Größe", "voilà", "ужасный сервис", "太差了", "سيئة"]
    texts += ["#neveragain, it cost £5", "40°", "what\ufffds up", "so très #décevant #notafan"]
    garbled_texts = [garble(text, code_page) for text in texts]
    assert list(normalize_texts(garbled_texts)) == list(normalize_texts(texts))
    assert get_flags(garbled_texts) == [0] * len(texts)


def test_kernel_reencodes_like_python_codecs():
    rng = random.Random(0)
    units = ["good", " ", " #notafan ", "’", "é", "😍", "日本", "ужас"]
    texts = ["".join(["it’s ", *rng.choices(units, k=rng.choice([0, 5, 800]))]) for _ in range(200)]
    garbled_texts = texts
    for _ in range(3):
        garbled_texts = [garble(text, "cp1252") if rng.random() < 0.5 else text for text in garbled_texts]
        result = prefilter.prefilter_texts(to_text_column(garbled_texts), load_word_trie())
        assert list(StringColumn(result.unsplit_texts)) == texts
        assert list(StringColumn(result.texts)) == list(normalize_texts(texts))
        assert not result.flags.any()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (garble("didn’t, très", "mac-roman"), "didn’t, très"),
        (garble("didn’t, très", "cp437"), "didn’t, très"),
        (garble(garble("didn’t 😡", "cp1252"), "cp1252"), "didn’t 😡"),
        ("café: didnâ€™t like 😡", "café: didn’t like 😡"),
        ("didn\x92t", "didn’t"),
        ("voilÃ le cafÃ©", "voilà le café"),
        ("voilà…»", "voilà…»"),  # In cp1252, an overlong encoding.
        ("didnâ€™t [b]like[/b] #neveragain", "didn’t like #never again"),
        ("IRMÃ… HYVÄ”", "IRMÃ… HYVÄ”"),
        ("Nestle\u0301 " + unicodedata.normalize("NFD", "최악 が"), "Nestlé 최악 が"),
        ("𝗪𝗼𝗿𝘀𝘁 𝓭𝓪𝔂 𝕆ℕ𝔼 🅱🅰🅳 ᴀᴡғᴜʟ ﬁne b̲a̲d̲", "Worst day ONE bad awful fine bad"),
        ("don<U+2019>t <U+0001F621> <U+D83D> <U+FFFFFFFF>", "don’t 😡  <U+FFFFFFFF>"),
        ("<U+00E2><U+20AC><U+2122> <U+0001D5EA>", "’ W"),
        ("ok:thumbsup::-1: :enraged_face: :nope: 1:100:2", "ok👍👎 😡 :nope: 1:100:2"),
        ("[B]Do not[/B] [url=https://a.b/c]rec[i]ommend[/i][/url] [sic]", "Do not recommend [sic]"),
        ("[list][*]slow[*]loud[/list]", "slow loud"),
        ("> great\n> > phone\n\nMine died.", "Mine died."),
        ("No.\r\n&gt; great\r\nIt died.", "No. It died."),
        ("[quote=Ann]great [QUOTE]a[/QUOTE] phone[/quote]Mine died.", "Mine died."),
        ("<blockquote>great</blockquote>Mine died.", "Mine died."),
        ("[quote]great phone[/quote]", "great phone"),
        ("> great phone\n\n@ann https://a.b", "> great phone @ann https://a.b"),
        ("Cons:\n> slow\n> loud", "Cons: > slow > loud"),
        (">buy phone\n>it dies\nmfw", ">buy phone >it dies mfw"),
        ("Late\n>:(\n>3 hours\n>!it dies!<", "Late >:( >3 hours >!it dies!<"),
        ("Price\n☐ Fair\n☑ High\n☐ Free [sic]", "Price High"),
        ("- [ ] great\n- [x] broken", "- - broken"),
        ("□ slow\n□ loud", "□ slow □ loud"),
    ],
)
def test_text_is_repaired(text, expected):
    assert normalize(text).split() == expected.split()


@pytest.mark.parametrize(
    "words",
    [
        *["worst purchase ever", "not impressed", "loved it", "not a fan", "what a joke", "dont buy", "so sad"],
        *["no me gusta", "pésimo servicio", "pas content", "nie wieder", "muito bom", "mai una gioia"],
        *["therapist", "disappointed", "kardashian", "xqzvkw", "a" * (MAX_LETTERS + 1)],
    ],
)
def test_hashtag_is_split(words):
    assert normalize(f"#{words.replace(' ', '')}!") == f"#{words.replace(' ', SEPARATOR)}!"


def test_result_does_not_depend_on_batch():
    rng = random.Random(0)
    units = [
        *"#:[]<>\n é’😍☐☑𝗪\u0301",
        "#lovedit",
        "#notafan ",
        "bad",
        "â€™",
        "Ã",
        "[/b]",
        ":tada:",
        "<U+0041>",
        "&gt;",
    ]
    texts = ["".join(rng.choices(units, k=rng.choice([0, 1, 3, 10, 400]))) for _ in range(300)]
    assert list(normalize_texts(texts)) == list(map(normalize, texts))


def test_splitting_only_inserts_separators():
    rng = random.Random(0)
    units = ["#", " #", " ", "a", "i", "not", "love", "día", "ever", "x", "A", "1", "é", "😍"]
    texts = ["".join(rng.choices(units, k=rng.randrange(60))) for _ in range(500)] + ["#" + "a" * MAX_LETTERS] * 200
    normalized = list(normalize_texts(texts))
    assert [text.replace(SEPARATOR, "") for text in normalized] == texts
    assert sum(SEPARATOR in text for text in normalized) > 50
    assert not re.search(f"[^a-zéí]{SEPARATOR}|{SEPARATOR}[^a-zéí]", " ".join(normalized))


def test_search_buffers_fit_longest_hashtags_with_most_words():
    texts = ["#" + (unit * MAX_LETTERS)[:MAX_LETTERS] for unit in ("a", "ha", "ai", "no", "international")] * 40
    assert list(normalize_texts(texts)) == list(map(normalize, texts))


def test_prefilter_flags_every_styled_letter_and_box():
    letters = set(map(chr, repairs.PLAIN_LETTERS)) - set(repairs.AMBIGUOUS_LETTERS)
    assert all(get_flags([*letters, *repairs.UNTICKED_BOXES]))


def test_every_entry_point_scores_normalized_text(model):
    texts = ["Wouldnâ€™t [b]recommend[/b]", "New phone #worstpurchaseever", "> so good\n\nbad :thumbsdown:"]
    clean_texts = ["Wouldn’t recommend", "New phone #WorstPurchaseEver", "bad 👎"]
    expected = list(model.score_batch(clean_texts))
    assert list(model.score_batch(texts)) == list(map(model.score, texts)) == expected
    assert list(moodwire.Subjects({"phone": []}).score_batch(model, texts)[0]) == expected
    assert list(map(model.explain, texts)) == list(map(model.explain, clean_texts))
    assert np.array_equal(*(model.tokenizer.extract_features(batch).keys for batch in (texts, clean_texts)))


def test_only_ngram_3_normalizes(model):
    old_model = artifact.from_bytes(artifact.to_bytes(replace_tokenizer(model, "ngram-2")))
    assert list(old_model.score_batch(CLEAN_TEXTS)) == list(model.score_batch(CLEAN_TEXTS))
    assert old_model.tokenizer.get_feature_names("#lovedit")[0] == "lovedit"
    assert old_model.score("𝗯𝗮𝗱").label == "unknown" != model.score("𝗯𝗮𝗱").label


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("NestlÃ© is fine", ["nestlé"]),
        ("Nestle\u0301 is fine", ["nestlé"]),
        ("𝗔𝗰𝗺𝗲 and Zenith", ["acme", "𝗭𝗲𝗻𝗶𝘁𝗵"]),
        ("> Acme is fine\n\nNestlé is not", ["nestlé"]),
        ("#rentacar #climatechange", ["rentacar", "#climatechange"]),
        ("#rent a car", []),
        ("Diablo II is great", ["diablo ii"]),
    ],
)
def test_subjects_match_normalized_text(model, text, expected):
    names = ["nestlé", "acme", "𝗭𝗲𝗻𝗶𝘁𝗵", "rentacar", "#climatechange", "diablo ii", "diablo iii"]
    subjects = moodwire.Subjects.parse(names)
    assert list(subjects.score(model, text)) == expected
    assert subjects.detect_mentions(model, [text]).tolist() == [bool(expected)]


def test_word_list_entry_applies_to_its_split_hashtag(model):
    assert SEPARATOR in normalize("#bagholder")
    adapted = apply_word_overrides(model, {"bagholder": "negative"})
    assert adapted.score("I am a #bagholder") == adapted.score("I am a bagholder") != model.score("I am a #bagholder")


def test_transformer_input_is_normalized_before_truncation():
    assert preprocess_text(f"> {'great ' * MAX_CHARACTERS}\n\nDidnâ€™t work #neveragain") == "Didn’t work #never again"
