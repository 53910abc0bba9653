"""From raw strings and integers to TensorFlow's ids."""

from ._functions import cross, fingerprint, hash_bucket, strings, to_number

__all__ = ["cross", "fingerprint", "hash_bucket", "strings", "to_number"]
