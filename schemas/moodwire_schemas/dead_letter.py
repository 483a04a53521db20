"""The headers that a dead letter adds to those of the source record. Every value is UTF-8 text.

Headers that Kafka Connect also writes use its names, so that tools for its dead-letter queues can read them.
"""

TOPIC = "__connect.errors.topic"
PARTITION = "__connect.errors.partition"
OFFSET = "__connect.errors.offset"
STAGE = "__connect.errors.stage"
REASON = "__connect.errors.exception.class.name"
DETAIL = "__connect.errors.exception.message"
SOURCE_TIMESTAMP = "moodwire.source.timestamp"
GROUP = "moodwire.group"
STUB = "moodwire.stub"

# The value of STAGE: Kafka Connect's name for the stage that deserializes a record's value.
VALUE_CONVERTER_STAGE = "VALUE_CONVERTER"

HEADERS = {
    TOPIC: "The source record's topic.",
    PARTITION: "The source record's partition, in decimal.",
    OFFSET: "The source record's offset, in decimal.",
    STAGE: f"The step that failed, as Kafka Connect names it: {VALUE_CONVERTER_STAGE}.",
    REASON: "Why the record was rejected, from a fixed set.",
    DETAIL: "One line that names the cause. It never holds message text.",
    SOURCE_TIMESTAMP: "The source record's timestamp, in milliseconds since 1970.",
    GROUP: "The consumer group that rejected the record.",
    STUB: "Only on a dead letter that was too large for its topic, and so holds just its source position.",
}
