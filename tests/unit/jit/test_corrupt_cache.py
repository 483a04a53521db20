import os
import subprocess
import sys

import pytest

SCRIPT = """
from moodwire.jit.decorators import kernel, needs_compilation

@kernel
def double_number(number):
    return 2 * number

needs_compilation(double_number)
print(double_number(4))
"""


@pytest.mark.parametrize(("suffix", "retained_ratio"), [("nbi", 0), ("nbi", 0.5), ("nbc", 0), ("nbc", 0.5)])
def test_truncated_cache_file_is_recompiled_and_replaced(tmp_path, suffix, retained_ratio):
    def run_script():
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
        process = subprocess.run([sys.executable, script], capture_output=True, text=True, env=environment)
        assert process.stdout == "8\n", process.stderr
        return process.stderr

    script = tmp_path / "kernel.py"
    script.write_text(SCRIPT)
    run_script()
    (cache_file,) = tmp_path.rglob(f"*.{suffix}")
    os.truncate(cache_file, int(cache_file.stat().st_size * retained_ratio))
    assert "Compiling" in run_script()
    assert run_script() == ""
