"""Keyword search over the help articles."""

import math
import re
from collections import Counter
from pathlib import Path

ARTICLES = (Path(__file__).parent / "data" / "help.txt").read_text(encoding="utf-8").splitlines()


def _words(text: str) -> set[str]:
    return {word.removesuffix("s") for word in re.findall(r"[a-z]{4,}", text.lower())}


_COUNTS = Counter(word for article in ARTICLES for word in _words(article))


def search(query: str, limit: int = 1) -> list[str]:
    """The articles that share the rarest words with the query."""
    wanted = _words(query)
    scores = {
        article: sum(math.log(len(ARTICLES) / _COUNTS[word]) for word in sorted(wanted & _words(article)))
        for article in ARTICLES
    }
    return sorted((article for article in ARTICLES if scores[article]), key=scores.get, reverse=True)[:limit]
