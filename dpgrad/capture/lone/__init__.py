"""Training on *lone* records: those of a loader that never yields more than one at a time.

The ordinary gradient is then the record's own, so nothing is captured and no operator needs a rule. The tracer still
runs, to refuse writes into saved state and values that are carried from one record to the next.
"""
