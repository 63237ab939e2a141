"""The error for a library that is not installed."""

from importlib.util import find_spec


def require(extra: str, *packages: str) -> None:
    """Raise unless the packages of one of aggbench's extras can be imported."""
    for package in packages:
        if find_spec(package) is None:
            raise ModuleNotFoundError(
                f"aggbench.integrations.{extra} needs {package}: in the clone of aggbench, run "
                f'pip install ".[{extra}]"',
                name=package,
            )
