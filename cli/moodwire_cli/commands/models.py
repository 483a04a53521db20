"""`moodwire models`, which manages the model store."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

from moodwire.config.pipeline import PublishSettings, StoreSettings
from moodwire.model import Model, artifact
from moodwire.store import open_store
from moodwire.store.manifest import PAUSE_NOTICE, Manifest, VersionEntry
from moodwire_cli.options import add_settings_options
from moodwire_cli.rendering.formatting import print_fields

app = typer.Typer(
    help="Manage the model store (model registry) that workers load from.", no_args_is_help=True, add_completion=False
)

# Not `type` statements, which Typer does not resolve.
VersionArgument = Annotated[str, typer.Argument(help="A version from `models list`, or a prefix of one.")]
ModelNameArgument = Annotated[
    str, typer.Argument(help="'current', 'shadow', or a version from `models list` or its prefix.")
]

_LEADING_CARD_FIELDS = ("recipe", "classes", "languages", "teacher", "evaluation", "data")


@app.command("list")
@add_settings_options
def list_versions(settings: StoreSettings, as_json: Annotated[bool, typer.Option("--json")] = False) -> None:
    """List the versions, newest first."""
    with open_store(settings) as store:
        manifest = store.read_manifest()
    if as_json:
        fields = {"versions", "history", "shadow", "rolled_back", "paused_by_rollback"}
        listing = manifest.model_dump(mode="json", include=fields)
        print(json.dumps({"current": manifest.current} | listing))
    elif not manifest.versions:
        print(f"The model store {store.location} is empty, so workers use the starter model.")
    else:
        table = Table("version", "role", "published (UTC)", "recipe", "classes", "size", box=None, pad_edge=False)
        for entry in reversed(manifest.versions):
            role = manifest.get_role(entry.version) or ""
            published = f"{entry.published_at:%Y-%m-%d %H:%M:%S}"
            size = f"{entry.size / 1e6:.1f} MB"
            table.add_row(entry.version, role, published, entry.recipe, str(len(entry.classes)), size)
        Console(markup=False).print(table)
        _print_pause_notice(manifest)


@app.command()
@add_settings_options
def show(
    settings: StoreSettings,
    version: ModelNameArgument = "current",
    as_json: Annotated[bool, typer.Option("--json", help="Print the complete card as JSON, as in a pipe.")] = False,
) -> None:
    """Show a version's model card: its role, training data and metrics."""
    with open_store(settings) as store:
        model = store.load_by_name(version)
        manifest = store.read_manifest()
    if as_json or not sys.stdout.isatty():
        print(json.dumps(_serialize_model_card(model, manifest), indent=2))
    else:
        print_fields(_format_model_card_fields(model, manifest))


@app.command()
@add_settings_options
def pull(
    settings: StoreSettings,
    version: ModelNameArgument,
    out: Annotated[Path, typer.Option(dir_okay=False, help="The file to write.")],
) -> None:
    """Save a version as a file."""
    with open_store(settings) as store:
        model = store.load_by_name(version)
    artifact.save(model, out)
    print(f"Saved {model.version} as {out}.")


@app.command()
@add_settings_options
def publish(
    settings: PublishSettings,
    file: Annotated[str, typer.Argument(help="The model's file, 'starter' or 'starter-linear'.")],
    shadow: Annotated[bool, typer.Option("--shadow", help="Make it the shadow, not the current model.")] = False,
) -> None:
    """Add a model and make it current, bypassing the quality gate."""
    model = artifact.load_artifact(file)
    with open_store(settings) as store:
        manifest = store.publish_model(model, settings.keep, as_shadow=shadow)
    print(f"{model.version} is the {'shadow' if shadow else 'current'} model in {store.location}.")
    _print_pause_notice(manifest)


@app.command()
@add_settings_options
def promote(settings: StoreSettings, version: VersionArgument) -> None:
    """Make a version current, bypassing the quality gate."""
    with open_store(settings) as store:
        print(f"{store.promote_version(version)} is the current model in {store.location}.")
        _print_pause_notice(store.read_manifest())


@app.command()
@add_settings_options
def rollback(settings: StoreSettings) -> None:
    """Restore the previous current version. Repeat it to roll back further, as far as the starter."""
    with open_store(settings) as store:
        print(f"{store.roll_back()} is the current model in {store.location}.")
        _print_pause_notice(store.read_manifest())


@app.command()
@add_settings_options
def shadow(settings: StoreSettings, version: Annotated[str, typer.Argument(help="A version, or 'none'.")]) -> None:
    """Set the shadow model, which scores a sample of the traffic for metrics only."""
    with open_store(settings) as store:
        shadow_version = store.set_shadow(None if version == "none" else version)
    prefix = f"{shadow_version} is the" if shadow_version else "There is no"
    print(f"{prefix} shadow model in {store.location}.")


def _print_pause_notice(manifest: Manifest) -> None:
    if manifest.paused_by_rollback:
        print(PAUSE_NOTICE, file=sys.stderr)


def _serialize_model_card(model: Model, manifest: Manifest) -> dict[str, Any]:
    """Return the card's fields and the version's role in the store, with the important fields first."""
    card = model.card.model_dump(mode="json", exclude={"seen_texts"})
    entry = _find_version_entry(model, manifest)
    published_at = entry.model_dump(mode="json")["published_at"] if entry else None
    header = {"version": model.version, "role": manifest.get_role(model.version), "published_at": published_at}
    return header | {name: card[name] for name in _LEADING_CARD_FIELDS if name in card} | card


def _format_model_card_fields(model: Model, manifest: Manifest) -> dict[str, str]:
    card = model.card
    role = manifest.get_role(model.version)
    entry = _find_version_entry(model, manifest)
    class_counts = ", ".join(f"{count:,} {label}" for label, count in card.data.fitted_rows.items())
    fields = {
        "Version": model.version + (f" ({role})" if role else ""),
        "Published": f"{entry.published_at:%Y-%m-%d %H:%M:%S} UTC" if entry else "never: it is a pretrained model",
        "Quality": _format_quality(model),
        "Fitted on": f"{sum(card.data.fitted_rows.values()):,} rows: {class_counts}",
        "Sources": ", ".join(card.data.sources),
        "Teacher": card.teacher or "",
        "Adapted from": str(card.options.get("from") or ""),
        "Languages": ", ".join(card.languages),
        "Recipe": f"{card.recipe}, {len(model.keys):,} features",
    }
    return {title: value for title, value in fields.items() if value}


def _find_version_entry(model: Model, manifest: Manifest) -> VersionEntry | None:
    return next((entry for entry in manifest.versions if entry.version == model.version), None)


def _format_quality(model: Model) -> str:
    metrics = model.card.evaluation
    if not metrics:
        return "not evaluated: no rows were held out"
    if metrics.accuracy is None:
        main_metric = f"agreement {metrics.agreement:.1%}"
    else:
        main_metric = f"accuracy {metrics.accuracy:.1%}"
    return f"{main_metric}, macro F1 {metrics.macro_f1:.3f}, on {metrics.rows:,} held-out rows"
