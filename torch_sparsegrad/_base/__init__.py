"""What everything else stands on: the compiled library, torch's internals, memory and bags."""
