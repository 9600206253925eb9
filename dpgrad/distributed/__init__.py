"""What ranks tell each other: the collectives, and the shards and buckets that they work on."""
