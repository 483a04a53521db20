"""Three-class labels for subjects, beside the text's label: python -m benchmarks.subjects [MODEL] [--validation]

A row's subject is the text of its span. It is scored through `Subjects`, once as the only subject, and once with the
subjects of all rows that have the same text. A subject that is rejected, unmatched or `unknown` counts as a mistake.
"""

import argparse
import functools
import random
from collections import defaultdict

import numpy as np

from benchmarks import corpus
from moodwire import MoodwireError, Subjects, load
from moodwire_schemas.labels import LABELS, UNKNOWN

TRAINING_TEXT_COUNT = 6000


def load_datasets(is_validation):
    """Return each set's rows as (text, subject, class index)."""
    labelled = corpus.load_distillation_sets()
    names = ["target-mams-val"] if is_validation else ["target-mams", "target-topics"]
    datasets = {f"`{name}`": labelled["tests"][name] for name in names}
    if is_validation:
        rows = sorted({tuple(row[:4]) for row in labelled["train"] if row[1] >= 0})
        texts = set(random.Random(0).sample(sorted({row[0] for row in rows}), TRAINING_TEXT_COUNT))
        datasets["Training sample"] = [row for row in rows if row[0] in texts]
    return {
        name: [(text, text[start:end].lower(), label) for text, start, end, label in rows]
        for name, rows in datasets.items()
    }


@functools.cache
def is_valid_subject(subject):
    try:
        Subjects({subject: []})
    except MoodwireError:
        return False
    return True


def predict_subject_labels(model, rows, includes_other_subjects):
    """Return each row's index into LABELS. Rows that have the same set of subjects are scored as one batch."""
    valid_rows = [(index, text, subject) for index, (text, subject, _) in enumerate(rows) if is_valid_subject(subject)]
    subjects_by_text = defaultdict(set)
    for _, text, subject in valid_rows:
        subjects_by_text[text].add(subject)
    batches = defaultdict(list)
    for index, text, subject in valid_rows:
        names = sorted(subjects_by_text[text]) if includes_other_subjects else [subject]
        batches[tuple(names)].append((index, text, subject))
    labels = np.full(len(rows), UNKNOWN)
    for names, batch in batches.items():
        _, mentions = Subjects(dict.fromkeys(names, ())).score_batch(model, [text for _, text, _ in batch])
        for (index, _, subject), predictions in zip(batch, mentions, strict=True):
            if subject in predictions:
                labels[index] = LABELS.index(predictions[subject].label)
    return labels


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="starter")
    parser.add_argument("--validation", action="store_true", help="use validation and training rows, not test sets")
    arguments = parser.parse_args()
    model = load(arguments.model)
    print("| Set | Rows | Label | Accuracy | Macro recall | No label |\n|---|--:|---|--:|--:|--:|")
    for dataset_name, rows in load_datasets(arguments.validation).items():
        expected = np.array([label for _, _, label in rows])
        for name, labels in {
            "The subject's, alone": predict_subject_labels(model, rows, includes_other_subjects=False),
            "The subject's, among the text's others": predict_subject_labels(model, rows, includes_other_subjects=True),
            "The text's": model.score_batch([text for text, _, _ in rows]).labels,
        }.items():
            macro_recall = np.mean([(labels[expected == label] == label).mean() for label in np.unique(expected)])
            print(
                f"| {dataset_name} | {len(rows):,} | {name} | {(labels == expected).mean():.1%} "
                f"| {100 * macro_recall:.1f} | {(labels == UNKNOWN).mean():.1%} |"
            )


if __name__ == "__main__":
    main()
