"""What a refusal tells the user to do, where several refusals share the advice."""

#: The remedy for whatever dpgrad cannot split by record. It follows a more specific one, if there is one.
ONE_BY_ONE = (
    "With make_private(max_physical_batch_size=1), any model and loss train exactly: each record then has a pass of "
    "its own, which takes several times as long as a batched step, and more on a GPU. "
    "With a privacy_unit, that needs max_rows=1, or a dataset with one item for each unit."
)
#: For a computation in which the records are meant to meet.
COUPLED = (
    "The records really depend on each other here, so none has a gradient of its own to clip. "
    "max_physical_batch_size=1 would run, but would change the meaning, since each record would meet only itself."
)
