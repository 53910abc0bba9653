"""What every table is made of: an index, a store, and the plans that look it up."""
