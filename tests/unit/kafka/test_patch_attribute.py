from types import SimpleNamespace

import pytest

from moodwire.kafka.patches.internals import patch_attribute


def test_patching_missing_attribute_raises():
    with pytest.raises(RuntimeError, match="has no _missing"):
        patch_attribute(SimpleNamespace(), "_missing", None)
