import os
from pathlib import Path

import pytest

from moodwire_trainer.datasets.loader import load_dataset


@pytest.fixture(scope="session")
def data_directory():
    if "MOODWIRE_DATA" not in os.environ:
        pytest.skip("needs the public data sets")
    return Path(os.environ["MOODWIRE_DATA"])


@pytest.fixture(scope="session")
def load_public_dataset(data_directory):
    def load_texts_and_labels(name):
        dataset = load_dataset([data_directory / f"{name}.jsonl.gz"])
        return dataset.texts, dataset.labels

    return load_texts_and_labels
