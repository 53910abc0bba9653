"""The lowest layer: loading the compiled library, torch's private interfaces, memory and bags."""
