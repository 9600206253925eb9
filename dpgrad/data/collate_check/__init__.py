"""Checking, by its results, that a collate function treats each record on its own.

- `check.py` is the way in. It wraps the function, and decides how much of each batch to check.
- `spot_check.py` compares some records' rows in the batch with the rows that they get alone.
- `replays.py` takes over if the function draws random numbers.
- `row_order.py` finds which record each row is, if the rows belong to privacy units.
- `joined_check.py` takes over if a record may have several rows, and `row_owners.py` finds the record of each.
  `row_plan.py` learns to predict that from the records' shapes.
- `trials.py` makes the extra calls of the function, and `state.py` undoes their side effects.
- `columns.py` compares the results.

In this package, the *real* batch is the one that the training loop gets, and a *trial* is any other selection of its
records that is collated for comparison. A record's *place* is its index in the list that the function is given. Its
*row* is its index in the result, which differs if the function sorts the records or leaves some out.
"""
