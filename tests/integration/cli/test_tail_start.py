from contextlib import closing
from unittest import mock

from moodwire import event_stream
from moodwire.config.pipeline import OutputSettings
from moodwire.errors import UnreachableError
from tests.support.pipeline import generate_messages
from tests.support.polling import wait_until


def test_tail_skips_existing_events_after_broker_outage_at_start(pipeline, monkeypatch):
    pipeline.create_topic(pipeline.output_topic, 1).produce(generate_messages(10), pipeline.output_topic)
    settings = OutputSettings(bootstrap_servers=pipeline.settings.bootstrap_servers, output_topic=pipeline.output_topic)
    responses = [UnreachableError("no Kafka broker responds"), *[mock.DEFAULT] * 100]
    monkeypatch.setattr(event_stream, "open_admin", mock.Mock(wraps=event_stream.open_admin, side_effect=responses))
    with closing(event_stream.follow_events(settings, from_start=False)) as batches:
        assert next(batches) == []
        pipeline.produce(generate_messages(1, 10), pipeline.output_topic)
        assert wait_until(lambda: next(batches)) == generate_messages(1, 10)
