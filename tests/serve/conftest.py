import pytest

from sdjax.serve import Server
from tests.support.serving import served_llm


@pytest.fixture
def serve():
    """Starts servers on loopback, over one engine that drafts for itself."""
    servers = []

    def start(**options):
        servers.append(Server(served_llm(), port=0, served_model_name="tiny", drain_timeout=5, **options))
        assert servers[-1].wait_until_ready(300)
        return servers[-1]

    yield start
    for server in servers:
        server.close()
    served_llm().wake_up()


@pytest.fixture
def server(serve):
    return serve()
