"""The two pretrained models."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import moodwire
from moodwire.model import artifact

WORDING_CASES = [json.loads(line) for line in Path(__file__).with_name("wording.jsonl").read_text("utf-8").splitlines()]
TEXTS_BY_LANGUAGE = {
    "de": ("Der Kundendienst war freundlich und sehr schnell", "Das Gerät ist nach einer Woche kaputt, nie wieder"),
    "es": ("El envío llegó rápido y el producto es excelente", "La aplicación no funciona y nadie me responde"),
    "fr": ("Le personnel est adorable et la chambre superbe", "Le colis est arrivé cassé, je suis très déçu"),
    "it": ("Il servizio è ottimo e il personale gentilissimo", "Il telefono si è rotto subito, sono molto deluso"),
    "pt": ("Adorei o atendimento, chegou muito rápido", "O aplicativo não funciona e ninguém responde"),
}

load_model = cache(moodwire.load)
for_each_model = pytest.mark.parametrize("name", artifact.PRETRAINED_PATHS)


@for_each_model
@pytest.mark.parametrize("case", WORDING_CASES, ids=lambda case: case["text"])
def test_wording_case_has_expected_label(name, case, request):
    if name in case.get("missed_by", ()):
        request.applymarker(pytest.mark.xfail(reason="a known mistake of this model", strict=True))
    assert load_model(name).score(case["text"]).label == case["label"]


@pytest.mark.parametrize("language", TEXTS_BY_LANGUAGE)
@pytest.mark.parametrize("is_tagged", [False, True])
def test_only_contextual_model_labels_other_languages(language, is_tagged):
    texts, tags = TEXTS_BY_LANGUAGE[language], [language if is_tagged else None] * 2
    assert [each.label for each in load_model("starter").score_batch(texts, tags)] == ["positive", "negative"]
    assert {each.label for each in load_model("starter-linear").score_batch(texts, tags)} == {"unknown"}


@for_each_model
@pytest.mark.parametrize("text", ["Het pakket is nog steeds niet aangekomen", "Очень плохой сервис", "", "@ann 12"])
def test_text_without_supported_language_is_unknown(name, text):
    assert load_model(name).score(text).label == "unknown"


@for_each_model
@pytest.mark.parametrize("sentence", ["I am {}", "My neighbour is {}", "I spoke to a {} person on Monday"])
def test_identity_terms_do_not_affect_score(name, sentence):
    words = (
        "gay straight lesbian trans male female Muslim Christian Jewish Black white Mexican Syrian Swiss deaf blind old"
    )
    assert np.ptp(load_model(name).score_batch(map(sentence.format, words.split())).scores) <= 0.1


@pytest.mark.parametrize(("name", "max_bytes"), [("starter", 20_000_000), ("starter-linear", 4_000_000)])
def test_size_and_card(name, max_bytes):
    model = load_model(name)
    assert artifact.PRETRAINED_PATHS[name].stat().st_size <= max_bytes
    assert model.classes == ("negative", "neutral", "positive")
    assert model.card.tokenizer.name == "ngram-3"
    assert (model.encoder is None) == (name == "starter-linear")
    assert sum(model.card.reference.confidence_shares) == pytest.approx(1)
    assert artifact.find_pretrained_model(model.version[:6]).version == model.version


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("@acme thanks, you lost my bag. Worst airline ever, never again.", {"@acme": "negative"}),
        ("Hey @acme! My bag is lost and the staff were rude. Awful.", {"@acme": "negative"}),
        ("Flew @acme today. Worst service ever. Rude crew, filthy seats.", {"@acme": "negative"}),
        ("@acme is amazing, @zenith is terrible", {"@acme": "positive", "@zenith": "negative"}),
        ("Great screen with a terrible battery", {"screen": "positive", "battery": "negative"}),
    ],
)
def test_subject_labels(text, expected):
    predictions = moodwire.Subjects(dict.fromkeys(expected, ())).score(load_model("starter"), text)
    assert {name: prediction.label for name, prediction in predictions.items()} == expected
