"""Each page's `sh` and `python` blocks run in order, as in a clone, with unique topic names."""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from moodwire_cli.reference import render_configuration_page
from tests.support.pipeline import generate_messages

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
OTHER_PAGES = [
    *(ROOT / name for name in ("CHANGELOG.md", "CONTRIBUTING.md", "NOTICE.md")),
    *(ROOT / directory / "README.md" for directory in ("scripts/starter", "trainer/moodwire_trainer/data")),
]


def find_code_blocks(page, *languages):
    matches = re.findall(r"^( *)```(\w+)\n(.*?)^\1```", page.read_text(), re.MULTILINE | re.DOTALL)
    return [
        (language, re.sub(f"(?m)^{indent}", "", code)) for indent, language, code in matches if language in languages
    ]


def build_output_pattern(expected):
    """Return a regex in which numbers, versions and column widths may differ, and "..." matches anything."""
    segments = re.split(r"(\b[0-9a-f]{12}\b|\d(?:[\d,.]*\d)?|\.\.\.|\s+)", expected.strip())
    return "".join(
        (r"\s+" if segment.isspace() else ".*" if segment == "..." else r"[0-9a-f,.]+")
        if index % 2
        else re.escape(segment)
        for index, segment in enumerate(segments)
    )


@pytest.mark.parametrize(
    "page", [page for page in PAGES if find_code_blocks(page, "sh", "python")], ids=lambda page: page.name
)
def test_code_blocks_print_documented_output(page, pipeline, tmp_path):
    (tmp_path / "cli").symlink_to(ROOT / "cli")
    commands = [
        code if language == "sh" else f"python - <<'PYTHON'\n{code}PYTHON\n"
        for language, code in find_code_blocks(page, "sh", "python")
    ]
    script = "".join(commands)
    env = os.environ | pipeline.env | {"MOODWIRE_INPUT_TOPIC": pipeline.input_topic, "MOODWIRE_METRICS_PORT": "0"}
    env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{env['PATH']}"
    with (tmp_path / "output").open("w") as output:
        command = ["bash", "-euo", "pipefail", "-c", script]
        shell = subprocess.Popen(command, cwd=tmp_path, env=env, stdout=output, stderr=output, start_new_session=True)
    try:
        assert shell.wait(800) == 0, (tmp_path / "output").read_text()[-3000:]
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
    printed = (
        (tmp_path / "output")
        .read_text()
        .replace(pipeline.input_topic, "posts")
        .replace(pipeline.output_topic, "sentiment")
    )
    expected = [line for _, block in find_code_blocks(page, "output") for line in block.splitlines() if line.strip()]
    assert expected, "a page that runs commands shows some of their output"
    for line in expected:
        assert re.search(build_output_pattern(line), printed), f"{line}\n{printed[-6000:]}"


def test_example_consumer_prints_events(pipeline):
    ((_, code),) = find_code_blocks(ROOT / "docs/messages.md", "py")
    code = code.replace("localhost:9092", pipeline.settings.bootstrap_servers).replace(
        "sentiment", pipeline.output_topic
    )
    pipeline.create_topic().produce(generate_messages(1))
    pipeline.start_worker().wait_until_handled(1)
    with subprocess.Popen([sys.executable, "-u", "-c", code], stdout=subprocess.PIPE, text=True) as consumer:
        line = consumer.stdout.readline()
        consumer.kill()
    assert line.startswith("0 positive 0.")
    assert len(code.splitlines()) == 10


def test_configuration_page_is_current():
    assert (ROOT / "docs/configuration.md").read_text() == render_configuration_page()


@pytest.mark.parametrize("page", [*PAGES, *OTHER_PAGES], ids=lambda page: str(page.relative_to(ROOT)))
def test_relative_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
