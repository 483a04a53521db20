import pytest

from tests.system.deployment.image import SimulatedImage


@pytest.fixture(scope="session")
def image(tmp_path_factory):
    image = SimulatedImage(tmp_path_factory.mktemp("image"))
    yield image
    image.make_writable()
