"""The Grafana dashboard, validated against the models of Grafana's Foundation SDK.

The SDK's `from_json` ignores unknown keys and accepts any value, so these tests follow its type annotations instead.
"""

import enum
import importlib
import json
import warnings
from pathlib import Path
from typing import Literal, Union, get_args, get_origin, get_type_hints

import pytest
from pydantic.alias_generators import to_camel

with warnings.catch_warnings(category=DeprecationWarning, action="ignore"):  # It recommends the v2 schema.
    from grafana_foundation_sdk.models import dashboard, prometheus, units

DASHBOARD_TEXT = (Path(__file__).parents[2] / "monitoring/dashboard.json").read_text()
UNITS = {value for name, value in vars(units).items() if not name.startswith("_") and isinstance(value, str)}
UNITS.add("suffix:/s")  # A custom unit, which the SDK cannot list.


def find_errors(value, annotation, path):
    """Return a message for each part of the JSON `value` that does not match the SDK type `annotation`."""
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin is Union:
        members = [member for member in arguments if value is None or member is not type(None)]
        return min((find_errors(value, member, path) for member in members), key=len)
    if origin is list and isinstance(value, list):
        return [
            error for index, item in enumerate(value) for error in find_errors(item, arguments[0], f"{path}[{index}]")
        ]
    if origin is dict and isinstance(value, dict):
        return [error for key, item in value.items() for error in find_errors(item, arguments[1], f"{path}.{key}")]
    if origin is Literal:
        is_valid = value in arguments
    elif isinstance(annotation, enum.EnumType):
        is_valid = value in [member.value for member in annotation]
    elif hasattr(annotation, "from_json") and isinstance(value, dict):
        return find_model_errors(value, annotation, path)
    else:
        is_valid = annotation in (object, type(value)) or (annotation is float and type(value) is int)
    return [] if is_valid else [f"{path}: {value!r} is not a {annotation}"]


def find_model_errors(value, model, path, **annotation_overrides):
    """Like `find_errors`, for an SDK class. `annotation_overrides` replace the types of its attributes, by JSON key."""
    annotations = {to_camel(name.removesuffix("_val")): hint for name, hint in get_type_hints(model).items()}
    annotations |= annotation_overrides
    errors = [f"{path}: unknown key {key!r}" for key in value.keys() - annotations.keys()]
    for key in value.keys() & annotations.keys():
        errors += find_errors(value[key], annotations[key], f"{path}.{key}")
    return errors


def find_panel_errors(panel):
    """Validate a panel with the models of its plugin, where the SDK's `Panel` accepts any object."""
    path = panel["title"]
    if panel["type"] == "row":
        return find_model_errors(panel, dashboard.RowPanel, path)
    plugin = importlib.import_module(f"grafana_foundation_sdk.models.{panel['type']}")
    errors = find_model_errors(panel, dashboard.Panel, path, options=plugin.Options, targets=list[prometheus.Dataquery])
    field_configs = [panel["fieldConfig"]["defaults"]]
    for override in panel["fieldConfig"]["overrides"]:
        for setting in override["properties"]:
            key, _, nested_key = setting["id"].partition(".")
            field_configs.append({key: {nested_key: setting["value"]} if nested_key else setting["value"]})
    for field_config in field_configs:
        errors += find_model_errors(
            field_config,
            dashboard.FieldConfig,
            f"{path}.fieldConfig",
            custom=getattr(plugin, "FieldConfig", type(None)),
            unit=Literal[*UNITS],
        )
    return errors


def find_dashboard_errors(text):
    document = json.loads(text)
    errors = find_model_errors(document, dashboard.Dashboard, "dashboard", panels=object)
    return errors + [error for panel in document["panels"] for error in find_panel_errors(panel)]


def test_dashboard_matches_sdk_models():
    assert find_dashboard_errors(DASHBOARD_TEXT) == []


@pytest.mark.parametrize(
    ("original", "replacement"),
    [
        ('"graphTooltip"', '"graphToolTip"'),
        ('"includeAll"', '"includesAll"'),
        ('"legendFormat"', '"legend"'),
        ('"displayMode": "basic"', '"displayMode": "simple"'),
        ('"showPoints": "never"', '"showPoints": "no"'),
        ('"custom.lineStyle"', '"custom.linestyle"'),
        ('"unit": "percentunit"', '"unit": "fraction"'),
        ('"decimals": 0', '"decimals": "0"'),
    ],
)
def test_validation_detects_invalid_key_or_value(original, replacement):
    assert find_dashboard_errors(DASHBOARD_TEXT.replace(original, replacement, 1))
