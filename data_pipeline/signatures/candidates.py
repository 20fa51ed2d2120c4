"""Finds the pairs of signatures that have nearly equal descriptors, by locality-sensitive hashing."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Int, UInt64

from data_pipeline.signatures.encoding import Keypoints

TABLE_COUNT = 32
MAX_DISTANCE = 13
"""The Hamming distance up to which two descriptors in one bucket are evidence."""
MAX_BUCKET_OFFSET = 24
"""Each descriptor is compared with at most this many of its bucket, so crowded buckets cost linear time."""
HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
INDEX_MASK = np.uint64(2**32 - 1)


def rank_candidates(signatures: Sequence[Keypoints], query_count: int | None) -> Int[np.ndarray, "pairs 2"]:
    """Returns index pairs (i, j), i < j, with at least two close descriptors, the strongest evidence first.

    With `query_count`, only pairs with i < query_count <= j.
    """
    descriptors = np.concatenate([keypoints["descriptor"] for keypoints in signatures])
    owners = np.repeat(np.arange(len(signatures)), [len(keypoints) for keypoints in signatures])
    # Most buckets hold one descriptor, whatever the cohort's size.
    key_bit_count = len(descriptors).bit_length() + 1
    random = np.random.default_rng(0)
    masks = [
        np.uint64(sum(1 << bit for bit in random.permutation(64)[:key_bit_count].tolist())) for _ in range(TABLE_COUNT)
    ]
    query_end = None if query_count is None else int(np.searchsorted(owners, query_count))
    matches = np.unique(np.concatenate([_match_within_buckets(descriptors, mask, query_end) for mask in masks]))
    first, second = np.divmod(matches, len(descriptors))
    is_relevant = owners[first] != owners[second] if query_end is None else (first < query_end) & (second >= query_end)
    first, second = first[is_relevant], second[is_relevant]
    evidence = MAX_DISTANCE + 1 - np.bitwise_count(descriptors[first] ^ descriptors[second])
    pairs, inverse, counts = np.unique(
        owners[first] * len(signatures) + owners[second], return_inverse=True, return_counts=True
    )
    order = np.argsort(-np.bincount(inverse, evidence), kind="stable")
    return np.stack(np.divmod(pairs[order[counts[order] >= 2]], len(signatures)), axis=1)


def _match_within_buckets(
    descriptors: UInt64[np.ndarray, "keypoints"], mask: np.uint64, query_end: int | None
) -> Int[np.ndarray, "matches"]:
    """Returns first * len(descriptors) + second for close descriptors that agree on the `mask` bits."""
    # With the index in the low half, a plain sort does the work of the much slower argsort.
    table = (descriptors & mask) * HASH_MULTIPLIER & ~INDEX_MASK | np.arange(len(descriptors), dtype=np.uint64)
    if query_end is not None:  # buckets without a query need no sorting
        prefixes = (table >> np.uint64(44)).view(np.int64)
        table = table[np.isin(prefixes, prefixes[:query_end], kind="table")]
    table.sort()
    indices = (table & INDEX_MASK).view(np.int64)
    sorted_descriptors = descriptors[indices]
    continues_bucket = np.append((table[1:] ^ table[:-1]) <= INDEX_MASK, False)
    positions, matches = np.flatnonzero(continues_bucket), []
    for offset in range(1, MAX_BUCKET_OFFSET + 1):
        distances = np.bitwise_count(sorted_descriptors[positions] ^ sorted_descriptors[offset:][positions])
        close = positions[distances <= MAX_DISTANCE]
        matches.append(indices[close] * len(descriptors) + indices[close + offset])
        positions = positions[continues_bucket[offset:][positions]]
    return np.concatenate(matches)
