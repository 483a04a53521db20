"""Labelled sets, and the classifiers that are compared on them. Each fits, and returns a function from texts to labels.

Each tunes itself on some of its training rows, and weighs the classes equally if `balanced`.
"""

import re
import tempfile
from collections import Counter

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, balanced_accuracy_score

from benchmarks import corpus
from moodwire_schemas.labels import LABELS
from moodwire_trainer import TrainOptions, train

INVERSE_PENALTIES = (0.3, 1, 3, 10, 30)
FASTTEXT_EPOCHS = (2, 5, 15)
VADER_NEUTRAL_THRESHOLD = 0.05  # Its authors' threshold.


def load_labelled_dataset(name):
    rows = corpus.load_rows(name)
    return np.array([row["text"] for row in rows], object), np.array([row["label"] for row in rows], object)


def assign_random_folds(count):
    return np.random.default_rng(0).permutation(count) % 10


def create_argmax_predictor(model):
    return lambda texts: np.array(LABELS, object)[model.score_batch(texts).logits.argmax(axis=0)]


def fit_moodwire(texts, labels, balanced=True, **arguments):
    return create_argmax_predictor(train(texts, labels, TrainOptions(holdout=0, balanced=balanced), **arguments).model)


def fit_tfidf(texts, labels, balanced=True, inverse_penalties=INVERSE_PENALTIES, solver="lbfgs"):
    vectorizer = TfidfVectorizer(ngram_range=(1, 2), min_df=2, sublinear_tf=True)
    matrix = vectorizer.fit_transform(texts)
    is_validation = assign_random_folds(len(texts)) == 0
    class_weight = "balanced" if balanced else None
    regression = LogisticRegression(class_weight=class_weight, max_iter=1000, solver=solver, warm_start=True)
    fitted = matrix[~is_validation]
    validation = matrix[is_validation]

    def compute_validation_score(inverse_penalty):
        predictions = regression.set_params(C=inverse_penalty).fit(fitted, labels[~is_validation]).predict(validation)
        return _compute_metric(labels[is_validation], predictions, balanced)

    regression.set_params(C=max(inverse_penalties, key=compute_validation_score)).fit(matrix, labels)
    return lambda texts: regression.predict(vectorizer.transform(texts))


def fit_fasttext(texts, labels, balanced=True):
    is_validation = assign_random_folds(len(texts)) == 0

    def compute_validation_score(epochs):
        return _compute_metric(
            labels[is_validation],
            _train_fasttext(texts[~is_validation], labels[~is_validation], balanced, epochs)(texts[is_validation]),
            balanced,
        )

    return _train_fasttext(texts, labels, balanced, max(FASTTEXT_EPOCHS, key=compute_validation_score))


def _compute_metric(labels, predictions, balanced):
    return (balanced_accuracy_score if balanced else accuracy_score)(labels, predictions)


def _train_fasttext(texts, labels, balanced, epochs):
    from fasttext import train_supervised

    def separate_tokens(text):
        return " ".join(re.findall(r"[\w']+|[^\w\s]", text.lower()))

    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
        shuffled = np.random.default_rng(0).permutation(len(texts))
        file.writelines(f"__label__{labels[row]} {separate_tokens(texts[row])}\n" for row in shuffled)
        file.flush()
        model = train_supervised(file.name, wordNgrams=2, dim=10, lr=0.5, epoch=epochs, thread=1, verbose=0)
    class_sizes = Counter(f"__label__{label}" for label in labels)

    def select_label(
        names, probabilities
    ):  # It has no class weights, so each probability is divided by its class's size.
        return names[np.argmax(probabilities / [class_sizes[name] if balanced else 1 for name in names])].removeprefix(
            "__label__"
        )

    return lambda texts: np.array(
        list(map(select_label, *model.predict([*map(separate_tokens, texts)], k=-1), strict=True)), object
    )


def fit_vader(texts, labels, balanced=True):
    from vaderSentiment.vaderSentiment import SentimentIntensityAnalyzer

    analyzer = SentimentIntensityAnalyzer()
    margin = VADER_NEUTRAL_THRESHOLD if "neutral" in set(labels) else 0

    def predict_label(text):
        score = analyzer.polarity_scores(text)["compound"]
        return "positive" if score >= margin else "negative" if score <= -margin else "neutral"

    return lambda texts: np.array(list(map(predict_label, texts)), object)
