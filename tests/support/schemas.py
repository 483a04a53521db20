"""The schema of a post, in Avro and in Protobuf."""

from functools import cache

from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass


def build_record_schema(name, /, **fields):
    """Return an Avro record schema, with a field for each keyword argument."""
    avro_fields = [{"name": field_name, "type": field_type} for field_name, field_type in fields.items()]
    return {"type": "record", "name": name, "fields": avro_fields}


POST_SCHEMA = build_record_schema("Post", id="string", text="string")


@cache
def build_post_message_class():
    """Return the Protobuf equivalent of POST_SCHEMA."""
    string = {"type": FieldDescriptorProto.TYPE_STRING, "label": FieldDescriptorProto.LABEL_OPTIONAL}
    fields = [{"name": name, "number": number, **string} for number, name in enumerate(["id", "text"], 1)]
    file = FileDescriptorProto(name="post.proto", syntax="proto3", message_type=[{"name": "Post", "field": fields}])
    pool = DescriptorPool()
    pool.Add(file)
    return GetMessageClass(pool.FindMessageTypeByName("Post"))
