"""Ragged tensors. The helpers here take one as `Parts`: flat values and a list of row splits."""
