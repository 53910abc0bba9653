"""The sharded form of each kind of table, and `shard`, which gives a model's tables that form."""
