"""`moodwire explain`, which shows the features behind a text's label."""

import json
from typing import Annotated

import typer

from moodwire.config.base import ModelSettings
from moodwire.runtime import freeze_gc_after_loading
from moodwire_cli.options import add_settings_options

app = typer.Typer(add_completion=False)


@app.command()
@add_settings_options
def explain(
    settings: ModelSettings,
    text: Annotated[str, typer.Argument(help="The text, in quotes.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print the explanation as JSON.")] = False,
) -> None:
    """Explain a text's label: show each feature's contribution to the logits."""
    with freeze_gc_after_loading():
        from moodwire.store.loader import load_model
        from moodwire_cli.rendering import evaluation

        model = load_model(settings.model, settings)
    # Undecodable bytes in an argument become surrogates, which are removed here.
    explanation = model.explain(text.encode(errors="ignore").decode())
    if as_json:
        details = {
            "contributions": [contribution._asdict() for contribution in explanation.contributions],
            "intercepts": explanation.intercepts,
            "logits": explanation.logits,
        }
        print(json.dumps({"model": model.version} | explanation.prediction._asdict() | details))
    else:
        evaluation.print_explanation(explanation)
