import json
import re

import pytest

from moodwire.errors import MoodwireError
from moodwire.files import read_messages
from moodwire.parsing.parser import MessageParser
from moodwire_trainer.datasets.loader import DatasetOptions, load_dataset, load_raw_messages, resolve_labels

NEG = "negative"
NEU = "neutral"
POS = "positive"


@pytest.fixture
def load_content(tmp_path):
    def write_and_load(content, name="a.csv", **options):
        if isinstance(content, list):
            content = "".join(json.dumps(value) + "\n" for value in content)
            name = "a.jsonl"
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return load_dataset([tmp_path / name], DatasetOptions(**options))

    return write_and_load


def build_table(column, labels):
    return f"text;{column}\n" + "".join(f"some text;{label}\n" for label in labels)


@pytest.mark.parametrize(
    ("column", "labels", "options", "expected"),
    [
        ("Sentiment", ["POSITIVE", " neg ", "Neutral.", "irrelevant", ""], {}, [POS, NEG, NEU]),
        ("label", [0, "1.0"], {}, [NEG, POS]),
        ("label", [-1, "+1"], {}, [NEG, POS]),
        ("label", [-1, 0, 1], {}, [NEG, NEU, POS]),
        ("label", [-2, -1, 0, 1, 2], {}, [NEG, NEG, NEU, POS, POS]),
        ("label", ["Somewhat negative", "very_positive"], {}, [NEG, POS]),
        ("label", [0, 2, 4], {}, [NEG, NEU, POS]),
        ("label", [True, False], {}, [POS, NEG]),
        ("label", [1, 2, 3, 4, 5], {}, [NEG, NEG, POS, POS]),
        ("voted_up", [True], {}, [POS]),
        ("recommended", ["No", "yes"], {}, [NEG, POS]),
        ("label", ["Rated 1 out of 5 stars", "2/5", "3 of 5"], {"neutral_stars": True}, [NEG, NEG, NEU]),
        ("rating", ["One Star", "four stars", "4,0 von 5 Sternen", "2-star", 5], {}, [NEG, POS, POS, NEG, POS]),
        ("rating", ["★☆☆☆☆", "⭐️⭐️⭐️⭐️", "five"], {}, [NEG, POS, POS]),
        ("rating", ["Terrible", "Average", "Very good", "Not Recommended"], {}, [NEG, NEU, POS, NEG]),
        ("label", [POS], {}, [POS]),
        ("stars", ["1 star", 3, "4,5"], {"neutral_stars": True}, [NEG, NEU, POS]),
        ("label", [1, 2], {"label_map": "1=negative, 2=pos"}, [NEG, POS]),
        ("label", [1, 4], {"label_map": "stars"}, [NEG, POS]),
        ("label", ["Meh", POS], {"label_map": "meh=neutral"}, [NEU, POS]),
        ("rating", [1, 5, 10], {"label_map": "1..4=negative,5..6=skip,7..10=positive"}, [NEG, POS]),
        ("Mood", [NEG], {"label_column": "mood"}, [NEG]),
    ],
)
def test_label_schemes_are_mapped(load_content, column, labels, options, expected):
    assert load_content(build_table(column, labels), **options).labels == expected
    assert load_content([{"text": "a", column: label} for label in labels], **options).labels == expected


@pytest.mark.parametrize(
    "labels",
    [
        [0, 1, 2],
        [1, 2],
        [1, 2, 3],
        [0],
        [1],
        range(1, 11),
        range(6),
        [POS, "postive"],
        ["2/10", "5/10"],
        ["4-5"],
        ["2 stars", "9 stars"],
    ],
)
@pytest.mark.parametrize("column", ["label", "rating"])
def test_ambiguous_label_scheme_is_rejected_with_hint(load_content, column, labels):
    with pytest.raises(MoodwireError, match=r"a\.csv: cannot infer .* `label_map`"):
        load_content(build_table(column, labels))


@pytest.mark.parametrize("labels", [range(5), range(4), range(-3, 4), range(1, 8), range(11), [-0.9, -0.1, 0.2, 0.8]])
def test_suggested_label_map_matches_scale(load_content, labels):
    with pytest.raises(MoodwireError) as error_info:
        load_content(build_table("label", labels))
    mapped_labels = load_content(
        build_table("label", labels), label_map=re.search("`label_map` '(.*?)'", str(error_info.value))[1]
    ).labels
    assert mapped_labels == sorted(mapped_labels)
    assert mapped_labels.count(NEG) == mapped_labels.count(POS) > 0


def test_suggested_label_map_lists_every_word(load_content):
    with pytest.raises(MoodwireError, match="'a=MEANING,b=MEANING,c=MEANING,d=MEANING,e=MEANING'"):
        load_content(build_table("label", "abcde"))


def test_label_map_must_be_valid_and_complete(load_content):
    with pytest.raises(MoodwireError, match="'0=awful' should be"):
        load_content(build_table("label", [0]), label_map="0=awful")
    with pytest.raises(MoodwireError, match="these labels: 1;"):
        load_content(build_table("label", [0, 1]), label_map="0=neutral")


def test_label_scheme_is_detected_per_file(tmp_path):
    (tmp_path / "a.csv").write_text(build_table("label", [0, 1]))
    (tmp_path / "b.csv").write_text(build_table("rating", [1, 5, 3]))
    assert load_dataset([tmp_path / "a.csv", tmp_path / "b.csv"]).labels == [NEG, POS, NEG, POS]


def load_labels_from_files(directory, *files):
    for number, labels in enumerate(files):
        (directory / f"{number}.csv").write_text(build_table("label", labels))
    return load_dataset([directory]).labels


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (([0, 1], [-1, 0, 1]), [NEU, POS, NEG, NEU, POS]),
        (([0, 1], [-1], [1, 5]), [NEU, POS, NEG, NEG, POS]),
        (([0], [1], [POS]), [NEG, POS, POS]),
        (([0, 4], [2]), [NEG, POS, NEU]),
        (([1, 2], [4, 5]), [NEG, NEG, POS, POS]),
        (([0, 1], [0, 2, 4], [1, 5]), [NEG, POS, NEG, NEU, POS, NEG, POS]),
    ],
)
def test_files_share_compatible_label_scheme(tmp_path, files, expected):
    assert load_labels_from_files(tmp_path, *files) == expected


@pytest.mark.parametrize("files", [([1], [0, 1], [1, 5]), ([0, 1], [-1, 1])])
def test_file_matching_two_label_schemes_is_rejected(tmp_path, files):
    with pytest.raises(MoodwireError, match=r"0\.csv: cannot infer"):
        load_labels_from_files(tmp_path, *files)


def test_rows_retain_language_tags(load_content):
    assert load_content("text,Language,label\na,de,pos\nb,de,\nc,,neg\n").languages == ["de", None]
    messages = [{"text": "a", "lang": "ar", "label": POS}, {"text": "b", "label": NEG}]
    assert load_content(messages).languages == ["ar", None]


def test_unlabelled_dataset_loads_texts(load_content):
    for content in ("review,lang\na,de\n,en\n", [{"review": "a", "lang": "de", "label": "odd"}, {"review": ""}]):
        dataset = load_content(content, labelled=False)
        assert (dataset.texts, dataset.labels, dataset.languages) == (["a"], [], ["de"])
        assert dataset.format_summary() == "1 row used, 1 dropped: 1 empty text"
    with pytest.raises(MoodwireError, match=r"a\.csv: no texts"):
        load_content("text\n", labelled=False)


def test_sentiment140_format_is_detected(load_content):
    line = '"{}","1467810369","Mon Apr 06 22:19:45 PDT 2009","NO_QUERY","someone","{}"\n'
    dataset = load_content((line.format(0, "no café, no fun") + line.format(4, "review")).encode("latin-1"))
    assert (dataset.texts, dataset.labels) == (["no café, no fun", "review"], [NEG, POS])


def test_headerless_table_uses_column_numbers(load_content):
    dataset = load_content("Good, I think\t1\nBad\t0\n", "a.txt", text_column="1", label_column="2")
    assert (dataset.texts, dataset.labels) == (["Good, I think", "Bad"], [POS, NEG])


def test_training_texts_match_worker_texts(load_content, tmp_path):
    dataset = load_content(
        [
            {"asin": "B1", "summary": "Neat", "reviewText": "Salt &amp; pepper", "overall": 5.0},
            {"asin": "B2", "summary": "One Star", "reviewText": "Broke", "overall": 1.0},
            {"review_id": "r", "text": "Cold soup", "stars": 2},
        ]
    )
    assert (dataset.texts, dataset.labels) == (["Neat\nSalt & pepper", "Broke", "Cold soup"], [POS, NEG, NEG])
    training_texts = load_content("asin,title,text,rating\nB1,Neat,Works,5\n").texts
    assert (
        training_texts == MessageParser().parse_batch(next(read_messages(tmp_path / "a.csv"))).texts == ["Neat\nWorks"]
    )


def test_json_field_aliases_and_nested_paths_are_resolved(load_content):
    assert load_content([{"Sentence": "a", "Polarity": "neg", "rating": 5}]).labels == [NEG]
    nested = [{"doc": {"said": "a", "stars": 4}}]
    assert load_content(nested, text_column="doc.said", label_column="doc.stars").labels == [POS]
    label_and_rating = [{"text": "a", "label": NEG, "rating": 5}]
    assert (load_content(label_and_rating).labels, load_content(label_and_rating, label_column="rating").labels) == (
        [NEG],
        [POS],
    )


def test_dropped_rows_are_counted_by_reason(load_content):
    lines = '{"text": "a", "rating": 5}\n\n{"text": " ", "rating": 1}\n{"text": "b"}\n{cut\n{cut\n'
    summary = load_content(lines, "a.jsonl").format_summary()
    assert summary.startswith("1 row used (1 positive), 4 dropped: 1 empty text; 2 invalid json (first in message 5")
    assert summary.endswith("; 1 no label")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("text,label\n", "no labelled rows"),
        ("text,label\na,\n", "no labelled rows; dropped 1 no label"),
        ("text,mood\na,b\n", "no label column among 'text', 'mood'.*`label_column`"),
        ([{"text": "a", "mood": "b"}], "no label column among 'text', 'mood'"),
        ([{"said": "a", "label": POS}], "no text among the keys 'said', 'label'"),
    ],
)
def test_dataset_without_usable_rows_is_rejected(load_content, content, cause):
    with pytest.raises(MoodwireError, match=cause):
        load_content(content)


def test_message_batches_are_loaded():
    def load_messages(batches, options):
        return resolve_labels([load_raw_messages(batches, options)], options)

    batches = [[b'{"text": "a", "label": 1, "mood": "neg"}', None], [], [b'{"text": "b", "label": 0}']]
    dataset = load_messages(batches, DatasetOptions())
    assert (dataset.texts, dataset.labels, dataset.dropped) == (["a", "b"], [POS, NEG], {"tombstone": 1})
    assert load_messages(batches, DatasetOptions(label_column="mood")).labels == [NEG]
