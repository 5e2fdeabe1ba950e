import pytest

from tests.parallel.threads import ThreadRanks


@pytest.fixture
def threads(monkeypatch):
    return ThreadRanks(monkeypatch)
