import json

from moodwire_schemas.deletion import parse_deletion
from tests.support.processes import run_command


def test_deletions_are_in_input_order_among_events():
    def build_change(operation, post_id):
        row_key = "before" if operation == "d" else "after"
        return json.dumps({"op": operation, "source": {}, row_key: {"id": post_id, "text": "lovely"}})

    changes = [("d", 1), ("c", 2), ("d", 2), ("c", 2), ("c", 3), ("d", 3)]
    result = run_command("score", "-", input="\n".join(build_change(*change) for change in changes))
    lines = result.stdout.splitlines()
    assert [("d" if "deleted" in line else "c", int(json.loads(line)["id"])) for line in lines] == changes
    assert (
        parse_deletion(lines[0]).model_dump(exclude_none=True) == json.loads(lines[0]) == {"id": "1", "deleted": True}
    )
