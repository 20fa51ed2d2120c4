"""Finds the pairs of signatures that show the same recording."""

from collections import Counter
from collections.abc import Sequence

from data_pipeline.signatures.candidates import rank_candidates
from data_pipeline.signatures.encoding import decode_signature
from data_pipeline.signatures.verification import score_pair

MIN_SCORE = 10
"""See docs/methods/copies.md for the scores of unrelated cines."""
REJECTION_BUDGET = 3000
"""Shared among the signatures: how many candidates may fail verification, which keeps its cost linear."""


def find_copies(signatures: Sequence[bytes], references: Sequence[bytes] | None = None) -> list[tuple[int, int]]:
    """Returns sorted pairs (i, j): i < j within `signatures`, or else (signature index, reference index).

    An empty signature matches nothing. Raises ValueError if one is malformed.
    """
    decoded = [decode_signature(signature) for signature in (*signatures, *(references or ()))]
    if not any(map(len, decoded)):
        return []
    query_count = None if references is None else len(signatures)
    max_rejections = max(REJECTION_BUDGET // len(decoded), 1)
    rejection_counts: Counter[int] = Counter()
    copies = []
    for first, second in rank_candidates(decoded, query_count).tolist():
        if min(rejection_counts[first], rejection_counts[second]) >= max_rejections:
            continue
        if score_pair(decoded[first], decoded[second]) >= MIN_SCORE:
            copies.append((first, second - (query_count or 0)))
        else:
            rejection_counts.update((first, second))
    return sorted(copies)
