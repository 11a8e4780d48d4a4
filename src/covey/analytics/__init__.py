"""Questions about the clients' data, each answered by a federated computation."""

from covey.analytics.text import tokenize
from covey.analytics.top_words import top_k_words

__all__ = ["tokenize", "top_k_words"]
