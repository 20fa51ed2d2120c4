"""TensorFlow as a reader of files only: quiet, off the GPU and off the network."""

import gc
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from types import ModuleType


@cache
def tensorflow() -> ModuleType:
    # Its C++ side reads these as it loads. The oneDNN notice ignores the log level.
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"
    with warnings.catch_warnings(action="ignore"), _importing_quickly():
        import tensorflow as tf
    tf.config.set_visible_devices([], "GPU")
    tf.get_logger().setLevel(logging.ERROR)
    return tf


@cache
def tensorflow_datasets() -> ModuleType:
    tensorflow()
    with warnings.catch_warnings(action="ignore"):
        import tensorflow_datasets as tfds
        from tensorflow_datasets.core.utils import gcs_utils
    gcs_utils._is_gcs_disabled = True  # or it looks for every dataset's description in Google's bucket
    logging.getLogger("absl").addFilter(lambda record: "tensorflow_datasets" not in record.pathname)
    return tfds


@contextmanager
def _importing_quickly() -> Iterator[None]:
    """Over half of TensorFlow's import goes to Keras, which is not used here, and to collections that free nothing."""
    with ExitStack() as restore:
        if "TF_USE_LEGACY_KERAS" not in os.environ:
            os.environ["TF_USE_LEGACY_KERAS"] = "1"  # it then looks for another package, and does without
            restore.callback(os.environ.pop, "TF_USE_LEGACY_KERAS")
        if gc.isenabled():
            gc.disable()
            restore.callback(gc.enable)
        yield
