"""Renders self-contained HTML pages from Jinja templates, with autoescaping."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

_SHARED_TEMPLATE_DIRECTORY = Path(__file__).parent / "data"


def render_html_file(path: Path, template: Path, **values: Any) -> None:
    """Render `template` with the variables `values`, and write the page to `path`.

    The template must start by including the shared head.html. Missing parent directories of `path` are created.
    """
    loader = FileSystemLoader([template.parent, _SHARED_TEMPLATE_DIRECTORY])
    environment = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    html = environment.get_template(template.name).render(values)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(html, "utf-8", errors="replace")
