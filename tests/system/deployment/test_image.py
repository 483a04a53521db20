import re

from tests.system.deployment.image import CACHE_WARNING, DOCKERFILE, PACKAGES, PROJECT, ROOT, read_dockerfile_stage

SCORE = ["moodwire", "score", "-"]
POST = '{"text": "I love it"}\n'


def test_kernels_load_from_read_only_cache_on_other_cpu(image, tmp_path):
    status, output = image.run_command("worker", SCORE, {"NUMBA_DEBUG_CACHE": "1", "HOME": str(tmp_path)}, POST)
    assert status == 0, output
    assert '"label":"positive"' in output, output
    assert f"data loaded from '{image.directory}" in output
    assert CACHE_WARNING not in output
    assert "saved to" not in output


def test_uncached_kernel_compiles_with_warning(image):
    """Also shows that the other tests' checks for this warning can fail."""
    code = "import numpy; from moodwire.kafka.codec import record_format; "
    code += "print(len(record_format.parse_batch_headers(numpy.zeros(0, 'u1'))), 'found')"
    status, output = image.run_command("worker", ["python", "-c", code])
    assert status == 0, output
    assert "0 found" in output, output
    assert f"{CACHE_WARNING} parse_batch_headers" in output, output


def test_worker_target_omits_train_extra(image):
    status, output = image.run_command(
        "worker", ["moodwire", "train", str(ROOT / "cli/moodwire_cli/sample/labelled.jsonl")]
    )
    assert status == 1, output
    assert "needs the 'train' extra" in output, output


def test_no_target_runs_as_root():
    for target in ("worker", "trainer", "second-opinion"):
        # Kubernetes can only verify a numeric user.
        assert int(re.findall(r"^USER (\d+)", read_dockerfile_stage(target), re.M)[-1]) > 0


def test_build_context_contains_required_files():
    allowed = re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.M)
    for path in ["pyproject.toml", PROJECT["project"]["readme"], *PACKAGES, *re.findall(r"/src/(\S+)", DOCKERFILE)]:
        assert (ROOT / path).exists(), path
        assert path in allowed or path.split("/")[0] in allowed, path


def test_second_opinion_target_writes_only_to_tmp():
    """Its user has no home directory, and only /tmp is writable."""
    instructions = read_dockerfile_stage("second-opinion")
    variables = dict(re.findall(r"^ENV (\w+)=(\S+)", instructions, re.M))
    for name in ("HF_HOME", "XDG_CACHE_HOME", "MPLCONFIGDIR"):
        assert variables.get(name, "").startswith("/tmp/"), name
    assert "WORKDIR /tmp" in instructions
