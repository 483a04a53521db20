"""The metadata that workers commit with each offset: `moodwire <output topic> <cluster id> <input topic id>`."""

from dataclasses import dataclass
from uuid import UUID


@dataclass(frozen=True, kw_only=True)
class OffsetMetadata:
    """Identifies the pipeline and the input topic that a committed offset belongs to.

    The two ids are None if the metadata does not have exactly four fields.
    """

    output_topic: str
    cluster_id: str | None = None
    input_topic_id: str | None = None


def format_offset_metadata(*, output_topic: str, cluster_id: str, input_topic_id: UUID | None) -> str:
    """Return the metadata string. `input_topic_id` is None on brokers that have no topic ids."""
    return f"moodwire {output_topic} {cluster_id} {input_topic_id}"


def parse_offset_metadata(text: str | None) -> OffsetMetadata | None:
    """Parse a committed offset's metadata, or return None if it is empty or another program wrote it."""
    match (text or "").split():
        case ["moodwire", output_topic, cluster_id, input_topic_id]:
            return OffsetMetadata(output_topic=output_topic, cluster_id=cluster_id, input_topic_id=input_topic_id)
        case ["moodwire", output_topic, *_]:
            return OffsetMetadata(output_topic=output_topic)
    return None
