import pytest

from tests.support.stores import write_store


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    """A complete store with every kind. Tests must not modify it."""
    return write_store(tmp_path_factory.mktemp("viewing") / "clip.zarr")
