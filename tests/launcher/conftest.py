import os
import socket
from unittest import mock

import pytest

_LAUNCHERS = ("RANK", "WORLD_", "LOCAL_", "GROUP_", "MASTER_", "SLURM_", "OMPI_", "PMI", "MPI_")


@pytest.fixture
def variables():
    """Sets `A=1 B=2`, as the only variables of any launcher. All changes are undone."""
    with mock.patch.dict(os.environ):
        for name in [name for name in os.environ if name.startswith(_LAUNCHERS)]:
            del os.environ[name]
        yield lambda text: os.environ.update(pair.split("=") for pair in text.split())


@pytest.fixture
def port():
    """It stays bound, so that no other test is given it, and a master can still listen on it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]
