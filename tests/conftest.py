import logging
import os
import random
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import settings

CUE_WORDS = {
    "negative": ["blarg", "snorf", "grull"],
    "neutral": ["tevo", "midlo"],
    "positive": ["zing", "floop", "yarn"],
}
FILLER_WORDS = ["the", "kettle", "bus", "was", "today", "it", "my", "this", "so", "phone", "came", "with", "a", "box"]

# Before numba loads. Bounds-checked code has a separate cache, or numba would reuse the unchecked build.
os.environ["NUMBA_BOUNDSCHECK"] = "1"
os.environ["NUMBA_CACHE_DIR"] = str(Path(__file__).parents[1] / ".cache" / "numba-checked")
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Its idle threads spin, which would slow parallel tests.
logging.getLogger("moodwire.jit.decorators").setLevel(logging.ERROR)  # Hides the notice about compiling.

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    """Before tests run in parallel, start the broker that they share, and compile once for all of them."""
    if config.getoption("numprocesses") and not hasattr(config, "workerinput"):
        from tests.support.brokers import start_shared_broker

        config.add_cleanup((stack := ExitStack()).close)
        with subprocess.Popen([sys.executable, config.rootpath / "deploy/precompile.py"]) as compiler:
            if "MOODWIRE_TEST_BROKER" not in os.environ:
                directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
                os.environ["MOODWIRE_TEST_BROKER"] = stack.enter_context(start_shared_broker(directory))
        if compiler.returncode:
            pytest.exit(f"deploy/precompile.py exited with status {compiler.returncode}")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a costly fixture run in one process."""
    for item in items:
        if expensive_fixtures := {"cluster", "image", "real_registry"} & set(getattr(item, "fixturenames", ())):
            item.add_marker(
                pytest.mark.xdist_group(min(expensive_fixtures) + "-acls" * (item.path.stem == "test_acls"))
            )


@pytest.fixture(scope="session")
def broker(tmp_path_factory):
    """A real broker's address. MOODWIRE_TEST_BROKER names one that is already running."""
    from tests.support.brokers import start_shared_broker

    if address := os.environ.get("MOODWIRE_TEST_BROKER"):
        yield address
    else:
        with start_shared_broker(tmp_path_factory.mktemp("broker")) as address:
            yield address


@pytest.fixture
def pipeline(broker):
    from tests.support.pipeline import PipelineHarness

    with PipelineHarness(broker) as pipeline:
        yield pipeline


@pytest.fixture(scope="session")
def generate_dataset():
    """Return a generator of texts in which one invented word determines the class. `noise` of labels are random."""

    def generate(count, classes=("negative", "neutral", "positive"), noise=0.1, seed=0):
        rng = random.Random(seed)
        true_labels = rng.choices(classes, k=count)
        texts = [
            " ".join(rng.sample([*rng.sample(FILLER_WORDS, 5), rng.choice(CUE_WORDS[label])], 6))
            for label in true_labels
        ]
        return texts, [rng.choice(classes) if rng.random() < noise else label for label in true_labels]

    return generate
