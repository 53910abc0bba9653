"""The parts of every table: an index from ids to rows, a store of rows, and plans for lookups."""
