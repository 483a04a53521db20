"""A worker with a second opinion rejects a stored model whose classes differ from the transformer's."""

import pytest

from moodwire.config.pipeline import StoreSettings
from moodwire.store import open_store
from moodwire_trainer import TrainOptions, train
from tests.support.models import build_constant_model
from tests.support.pipeline import generate_messages
from tests.support.transformers import write_word_count_model

pytestmark = pytest.mark.needs_transformers


@pytest.mark.timeout(600)
def test_two_class_model_is_rejected_by_running_and_starting_workers(pipeline, tmp_path):
    def count_rejections():
        return worker.log.count(f"Rejected model {two_class_model.version}: the second opinion's classes")

    texts = [f"{word} {index}" for index in range(20) for word in ("bad", "good")]
    labels = ["negative", "positive"]
    two_class_model = train(texts, labels * 20, TrainOptions(recipe="counts", holdout=0)).model
    three_class_model = build_constant_model("positive")
    store_directory = str(tmp_path / "models")
    options = (
        "--store",
        store_directory,
        "--second-opinion",
        write_word_count_model(tmp_path / "onnx", {"a": "negative"}),
    )
    with open_store(StoreSettings(store=store_directory)) as store:
        store.publish_model(three_class_model, keep=10)
        store.publish_model(two_class_model, keep=10, as_shadow=True)
        worker = pipeline.create_topic().start_worker(*options)
        worker.wait_until(lambda: worker.request_path("/readyz")[0] == 200, timeout_seconds=300)
        assert f"with shadow {two_class_model.version}" in worker.log
        store.promote_version(two_class_model.version)
    worker.wait_until(lambda: worker.log.count("Serving model") == 2)
    pipeline.produce(generate_messages(4))
    worker.wait_until_handled(4)
    assert (count_rejections(), worker.get_metric("moodwire_model_fallback")) == (1, 1)
    worker.stop()

    worker = pipeline.start_worker(*options)
    pipeline.produce(generate_messages(4, 4))
    worker.wait_until_handled(4)
    assert (count_rejections(), worker.get_metric("moodwire_model_fallback")) == (1, 1)
    assert {event["model"] for event in pipeline.wait_for_events(8)} == {three_class_model.version}
