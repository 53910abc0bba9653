"""Ragged tensors. Below the class, one is its flat values and a list of row splits."""
