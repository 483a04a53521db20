import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest

from moodwire.errors import InputError, format_option_name, format_parameter, use_parameter_formatter
from moodwire.files.input_file import prefix_errors_with_path
from moodwire.label_mapping import UnmappedLabelsError, map_labels


def test_parameter_formatter_applies_to_all_threads_and_is_restored():
    with use_parameter_formatter(format_option_name), ThreadPoolExecutor(1) as executor:
        assert executor.submit(format_parameter, "text_column").result() == "--text-column"
    assert format_parameter("text_column") == "`text_column`"


def test_path_prefix_preserves_error_type_and_attributes():
    labels = ["happy", "positive"]
    with pytest.raises(UnmappedLabelsError) as exception_info, prefix_errors_with_path("a.csv"):
        map_labels(labels, [labels], is_rating_column=False, label_map=None, neutral_stars=False)
    error = exception_info.value
    assert error.labels == {"happy"}
    assert error.problem == "a.csv: cannot infer the sentiment of these labels: 'happy'"
    assert str(error) == f"{error.problem}; {error.hint}"


def test_pickling_preserves_context_and_hint():
    error = InputError("invalid row", hint="fix it")
    error.add_context("a.csv")
    assert str(pickle.loads(pickle.dumps(error))) == "a.csv: invalid row; fix it"
