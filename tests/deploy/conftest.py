import socket

import pytest
from deployment import Deployment


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.fixture
def deployed(tmp_path, port):
    deployment = Deployment(tmp_path, port)
    yield deployment
    for process in deployment.processes:
        process.end()
        print(f"--- {process.log.name}\n{process.output}")  # pytest shows this after a failure
