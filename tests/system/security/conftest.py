import os

import pytest

from tests.support.pipeline import PipelineHarness
from tests.system.security.cluster import start_secured_cluster


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    with start_secured_cluster(tmp_path_factory.mktemp("secured")) as cluster:
        yield cluster


@pytest.fixture
def pipeline(cluster):
    with PipelineHarness(cluster.get_address("OPEN")) as pipeline:
        yield pipeline


@pytest.fixture(autouse=True)
def isolated_aws_environment(monkeypatch, tmp_path):
    """Prevent credential lookups on this machine or at a metadata address."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path / "absent"))
