import signal
import subprocess
import sys
from importlib import metadata

import pytest

from tests.support.processes import run_command

INTERRUPT_ON_IMPORT_SCRIPT = """
import signal, sys
module, sys.argv = sys.argv[1], ["moodwire", "worker"]
sys.addaudithook(lambda event, args: event == "import" and args[0] == module and signal.raise_signal(signal.SIGINT))
signal.signal(signal.SIGINT, signal.default_int_handler)
from moodwire_cli.main import main
main()
"""


def test_version_option_prints_package_version():
    assert run_command("--version").stdout == f"moodwire {metadata.version('moodwire')}\n"


@pytest.mark.parametrize("module", ["typer", "pydantic_settings"])
def test_sigint_during_import_prints_no_traceback(module):
    process = subprocess.run(
        [sys.executable, "-c", INTERRUPT_ON_IMPORT_SCRIPT, module], capture_output=True, timeout=60
    )
    assert (process.returncode, process.stderr) == (-signal.SIGINT, b"")


def test_help_groups_options_and_truncates_none():
    help_text = run_command("worker", "--help", env={"COLUMNS": "80"}).stdout
    worker_section, _, connection_sections = help_text.partition("\nKafka cluster:\n")
    cluster_section, _, registry_section = connection_sections.partition("\nSchema Registry:\n")
    assert "  --input-topic " in worker_section
    assert "  --bootstrap-servers " in cluster_section
    assert "  --schema-registry-oauth-client-secret-file " in registry_section
