"""The headline metric of each labelled set."""

import numpy as np


def compute_metric(set_name, class_indexes, logits):
    """Return a percentage: sign accuracy for two classes, macro F1 for UMSAB, accuracy for MAMS, else macro recall.

    `logits` has shape (row_count, 3).
    """
    expected, predicted = np.asarray(class_indexes), logits.argmax(axis=1)
    if 1 not in expected:
        return 100 * np.mean((logits[:, 2] > logits[:, 0]) == (expected == 2))
    if set_name.startswith("target-mams"):
        return 100 * np.mean(predicted == expected)
    correct_counts = np.bincount(expected[predicted == expected], minlength=3)
    expected_counts, predicted_counts = np.bincount(expected, minlength=3), np.bincount(predicted, minlength=3)
    if set_name.startswith("umsab"):
        return 100 * np.mean(2 * correct_counts / (expected_counts + predicted_counts))
    return 100 * np.mean(correct_counts / expected_counts)


def format_metrics(metrics):
    return ", ".join(f"{name} {value:.1f}" for name, value in metrics.items())
