"""The private optimizer, the charging of its steps, and checkpoints."""
