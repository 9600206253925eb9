"""The private loader: drawing records, collating them, and tagging each batch with its draw."""
