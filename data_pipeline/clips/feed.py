"""Blocks of clips in any order from a TFDS dataset's records, through tf.data."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int, UInt8

from data_pipeline.clips.tensorflow_setup import tensorflow
from data_pipeline.errors import InputError

BLOCKS_AHEAD = 2
BLOCKS_PER_PIPELINE = 256
"""Row lists are handed to TensorFlow this many at a time, so that its threads never call back into Python."""
CLIPS_PER_BATCH = 16
RECORD_OVERHEAD = 16
"""A TFRecord is a 64-bit length and its checksum, the data, and the data's checksum."""

Clips = UInt8[np.ndarray, "clips frames size size"]


class RecordClips:
    """A `ClipStore` that reads each clip straight from its place in the dataset's files."""

    def __init__(self, folder: Path, shape: tuple[int, int, int, int]) -> None:
        self._folder = folder
        self._shape = shape

    def blocks(self, rows: Iterable[Int[np.ndarray, "block"]]) -> Iterator[Clips]:
        pending = iter(rows)
        cases = np.arange(self._shape[0])  # indexing these checks the rows as an array of clips would
        while lists := [cases[np.asarray(block, np.int64)] for block in islice(pending, BLOCKS_PER_PIPELINE)]:
            ahead = BLOCKS_AHEAD * max(map(len, lists[1:]), default=CLIPS_PER_BATCH)
            clips = chain.from_iterable(self._batches(np.concatenate(lists), ahead))
            for block_rows in lists:
                block = np.empty((len(block_rows), *self._shape[1:]), np.uint8)
                for place in block:
                    place[...] = next(clips)
                yield block

    def _batches(self, rows: Int[np.ndarray, "clips"], ahead: int) -> Iterator[Clips]:
        tf = tensorflow()

        def read_record(file: Any, offset: Any) -> Any:
            # Only the raw operation can start at an offset. It checks each record's checksum.
            records = tf.raw_ops.TFRecordDatasetV2(
                filenames=file, compression_type="", buffer_size=0, byte_offsets=offset
            )
            return tf.data.experimental.from_variant(records, tf.TensorSpec([], tf.string)).take(1)

        def parse(records: Any) -> Any:
            clips = tf.io.parse_example(records, {"clip": tf.io.FixedLenFeature([], tf.string)})["clip"]
            return tf.reshape(tf.io.decode_raw(clips, tf.uint8), [-1, *self._shape[1:]])

        files, offsets = self._records
        as_written = tf.autograph.experimental.do_not_convert
        dataset = tf.data.Dataset.from_tensor_slices((files[rows], offsets[rows])).flat_map(as_written(read_record))
        dataset = dataset.batch(CLIPS_PER_BATCH).map(as_written(parse))
        damage = (tf.errors.DataLossError, tf.errors.NotFoundError)
        try:
            yield from dataset.prefetch(ahead // CLIPS_PER_BATCH + 1).as_numpy_iterator()
        except damage as error:
            raise self._damaged() from error

    @cached_property
    def _records(self) -> tuple[np.ndarray, Int[np.ndarray, "cases"]]:
        """Each case's file, and its offset there."""
        files: list[bytes] = []
        offsets: list[int] = []
        for shard in sorted(self._folder.glob("*.tfrecord-*")):
            size, offset = shard.stat().st_size, 0
            with shard.open("rb", buffering=0) as file:
                while offset < size and len(offsets) <= self._shape[0]:
                    files.append(bytes(shard))
                    offsets.append(offset)
                    file.seek(offset)
                    offset += int.from_bytes(file.read(8), "little") + RECORD_OVERHEAD
        if len(offsets) != self._shape[0]:
            raise self._damaged()
        return np.array(files, object), np.array(offsets, np.int64)

    def _damaged(self) -> InputError:
        return InputError(f"The cached dataset {self._folder} is damaged. Delete it and run the command again.")
