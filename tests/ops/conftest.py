import pytest

from eqtrain.ops import attending, cross_entropy


@pytest.fixture
def small_blocks(monkeypatch):
    """Makes tiny inputs take the paths of long sequences and large vocabularies."""
    monkeypatch.setattr(attending, "QUERIES_AT_ONCE", 2)
    monkeypatch.setattr(attending, "_CAUSAL_SPANS", 2)
    monkeypatch.setattr(cross_entropy, "WORDS_AT_ONCE", 8)
