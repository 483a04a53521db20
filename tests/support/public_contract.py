"""Compares names that users' programs depend on with those listed in public_contract.json.

Add a new name to that file. Renaming or removing a name breaks users' programs, and needs an upgrade step.
"""

import json
from pathlib import Path

EXPECTED_NAMES = json.loads(Path(__file__).with_suffix(".json").read_text())


def collect_keys(value, path=""):
    """Map the path of each object in the JSON `value`, such as ".groups[].labels", to its keys."""
    keys_by_path = {}
    if isinstance(value, dict):
        keys_by_path[path or "."] = set(value)
        children = [(f"{path}.{key}", child) for key, child in value.items()]
    else:
        children = [(f"{path}[]", child) for child in value] if isinstance(value, list) else []
    for child_path, child in children:
        for object_path, keys in collect_keys(child, child_path).items():
            keys_by_path.setdefault(object_path, set()).update(keys)
    return keys_by_path


def assert_names(section, names_by_path):
    expected = {path: set(names.split()) for path, names in EXPECTED_NAMES[section].items()}
    assert names_by_path == expected, f"{section}: expected {expected}, got {names_by_path}"


def assert_json_keys(section, json_text):
    assert_names(section, collect_keys(json.loads(json_text)))
