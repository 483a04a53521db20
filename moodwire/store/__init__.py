"""The model store: training jobs publish model versions to it, and workers load them from it."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from moodwire.config.pipeline import KAFKA_STORE_PREFIX, StoreSettings
from moodwire.store.model_store import ModelStore, StoreBackend


@contextmanager
def open_store(settings: StoreSettings) -> Iterator[ModelStore]:
    """Open the model store at the URL `settings.store`."""
    with closing(open_backend(settings)) as backend:
        yield ModelStore(backend)


def open_backend(settings: StoreSettings) -> StoreBackend:
    """Create the backend for the scheme of `settings.store`, and import only its dependencies. The caller closes it."""
    url = settings.store
    if url.startswith(KAFKA_STORE_PREFIX):
        from moodwire.store.kafka_topic import KafkaTopicBackend

        return KafkaTopicBackend(settings, url.removeprefix(KAFKA_STORE_PREFIX))
    from moodwire.store.filesystem import FilesystemBackend, S3Backend

    return S3Backend(url) if url.startswith(("s3://", "s3a://")) else FilesystemBackend(url)
