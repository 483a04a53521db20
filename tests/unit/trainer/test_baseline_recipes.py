"""The `freq` and `counts` recipes reproduce the published results of their methods."""

import numpy as np
import pytest

from moodwire.model import Model
from moodwire.text.tokenizers import TokenizerSettings, build_tokenizer
from moodwire_trainer import TrainOptions, evaluate, train
from moodwire_trainer.datasets.loader import read_vocabulary
from moodwire_trainer.evaluation.error_analysis import compute_frequency_features, find_top_weighted_words


def test_frequency_features_sum_class_counts():
    # Each value is (positive count, negative count).
    counts_by_word = {"i": (3, 3), "am": (3, 3), "happy": (2, 0), "because": (1, 0)}
    counts_by_word |= {"learning": (1, 1), "nlp": (1, 1), "sad": (0, 2), "not": (0, 1)}
    card = train(["good", "bad"], ["positive", "negative"], TrainOptions(recipe="freq", holdout=0)).model.card
    unstemmed_settings = TokenizerSettings(name="word-1")
    keys = build_tokenizer(unstemmed_settings).extract_features(list(counts_by_word)).keys
    counts = np.array(list(counts_by_word.values()), np.uint32)[keys.argsort(), ::-1]
    model = Model(
        card.model_copy(update={"tokenizer": unstemmed_settings}), np.sort(keys), np.zeros((8, 2), np.float32), counts
    )
    assert compute_frequency_features(model, ["I am sad, I am not learning NLP"]).tolist() == [[11, 8]]


def test_freq_step_matches_manual_computation():
    options = TrainOptions(recipe="freq", holdout=0, step=0.1, steps=1)
    model = train(["happy happy day", "sad day"], ["positive", "negative"], options).model
    assert model.frequencies("Happy") == {"negative": 0, "positive": 2}
    # The features are [1, 3, 1] and [1, 1, 2], and both residuals have magnitude 0.5.
    assert model.card.fit.theta == [pytest.approx([0, 0.05, -0.025])]
    assert model.score("happy").score == pytest.approx(np.tanh(2 * 0.05 / 2))


@pytest.mark.parametrize(("pooling", "weight"), [(None, 0.1), ("presence", 0.05)])
def test_counts_step_matches_manual_computation(pooling, weight):
    options = TrainOptions("counts", holdout=0, step=0.1, steps=1, vocabulary=["great", "bad"], pooling=pooling)
    model = train(["Great, great toy!", "bad toy"], ["positive", "negative"], options).model
    assert model.score("great").score == pytest.approx(np.tanh(weight / 2))
    assert model.score("toy").label == "unknown"


@pytest.mark.parametrize(
    ("pooling", "cost", "theta"),
    [(None, 0.228896, [6.081e-8, 5.37154e-4, -5.61078e-4]), ("counts", 0.225213, [6.034e-8, 5.38196e-4, -5.58303e-4])],
)
def test_freq_reproduces_twitter_samples_results(load_public_dataset, pooling, cost, theta):
    options = TrainOptions(recipe="freq", holdout=0, step=1e-9, steps=1500, pooling=pooling)
    model = train(*load_public_dataset("tweets/twitter-samples-train"), options).model
    assert np.count_nonzero(model.counts) == 11_425
    assert model.card.fit.cost == pytest.approx(cost, abs=5e-7)
    assert model.card.fit.theta[0][0] == pytest.approx(theta[0], abs=5e-12)
    assert model.card.fit.theta[0][1:] == pytest.approx(theta[1:], abs=5e-10)
    assert evaluate(model, *load_public_dataset("tweets/twitter-samples-test")).accuracy == 0.995


def test_counts_reproduces_baby_review_results(load_public_dataset, data_directory):
    reviews = load_public_dataset("reviews/uw-baby-words")
    words = read_vocabulary(data_directory / "reviews/uw-important-words.json")
    training = train(*reviews, TrainOptions(recipe="counts", holdout=0, step=1e-7, steps=301, vocabulary=words))
    is_predicted_positive = training.model.score_batch(reviews[0]).scores > 0  # The course has no `unknown`.
    is_correct = is_predicted_positive == (np.array(reviews[1]) == "positive")
    confusion = np.array(evaluate(training.model, *reviews).confusion)
    assert training.model.card.fit.log_likelihood == pytest.approx(-35268.512127, abs=5e-7)
    assert (is_predicted_positive.sum(), is_correct.sum()) == (25_126, 39_903)
    assert (confusion[:, 1].sum(), confusion.trace()) == (24_514, 39_561)
    assert sum(training.model.frequencies("perfect").values()) == 2_955
    assert [
        " ".join(word.name for word in top_words)
        for top_words in find_top_weighted_words(training.model, training.fitted.texts, 10)
    ] == [
        "great love easy little loves well perfect old nice daughter",
        "would product money work even disappointed get back return monitor",
    ]
