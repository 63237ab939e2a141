import pytest

from tests.cli.conftest import cli

__all__ = ["cli"]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file's tests share a worker and its fixtures, except the checks, which fill the gaps."""
    for item in items:
        if item.path.name != "test_check.py":
            is_framework = item.path.parent.name == "integrations"
            item.add_marker(
                pytest.mark.xdist_group("frameworks" if is_framework else item.path.stem)
            )
