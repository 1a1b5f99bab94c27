import pytest

from eqtrain.ops import attend, cross_entropy


@pytest.fixture
def small_blocks(monkeypatch):
    """Makes tiny inputs take the paths of long sequences and large vocabularies."""
    monkeypatch.setattr(attend, "QUERIES_AT_ONCE", 2)
    monkeypatch.setattr(attend, "_CAUSAL_SPANS", 2)
    monkeypatch.setattr(cross_entropy, "WORDS_AT_ONCE", 8)
