import random

import pytest

from moodwire.summary.phrases import find_rising_phrases


def add_details(templates, count, seed=0):
    """Return `count` distinct texts."""
    rng = random.Random(seed)
    return [f"{templates[index % len(templates)]}, x{rng.randrange(10**9)}" for index in range(count)]


@pytest.mark.parametrize(
    "usual_text, incident_texts, expected_words",
    [
        ("the flight was fine", ["they told me about my bag", "where are our bags"], {"bag", "bags"}),
        ("el vuelo fue bien", ["no sé nada de mi maleta", "dónde están las maletas"], {"maleta", "maletas"}),
        ("o voo foi bom", ["não sei nada da minha mala", "onde estão as malas"], {"mala", "malas"}),
        ("le vol est bien", ["je ne sais rien de l'écran", "où sont les écrans"], {"écran", "écrans"}),
        ("der Flug war gut", ["wo ist denn meine Tasche", "die Taschen sind weg"], {"tasche", "taschen"}),
        ("il volo va bene", ["non ho più l'ombrello", "dove sono gli ombrelli"], {"ombrello", "ombrelli"}),
    ],
)
def test_inflections_merge_and_function_words_are_dropped(usual_text, incident_texts, expected_words):
    texts = add_details([usual_text], 60) + add_details(incident_texts, 40, 1)
    phrases = find_rising_phrases(texts, add_details([usual_text], 500, 2))
    assert len(phrases) == 1
    assert phrases[0].text in expected_words
    assert (phrases[0].ratio, phrases[0].reference_ratio) == (0.4, 0)


def test_stop_word_of_another_language_can_be_a_topic():
    phrases = find_rising_phrases(add_details(["where is the car"], 20), add_details(["it was fine"], 200))
    assert [phrase.text for phrase in phrases] == ["car"]


def test_copies_usual_words_and_subject_are_not_rising():
    baseline = add_details(["the airline was fine", "an airline seat"], 400)
    copies = [f"RT @user{index}: boycott everything! https://example.com/{index}" for index in range(200)]
    texts = add_details(["Acme, the airline, was fine", "an airline seat"], 100, 1) + copies
    assert find_rising_phrases(texts, baseline, "acme") == []
    assert [phrase.text for phrase in find_rising_phrases(texts, baseline)] == ["acme"]


def test_empty_input_has_no_phrases():
    assert find_rising_phrases([], []) == find_rising_phrases(add_details(["bag"], 9), []) == []
