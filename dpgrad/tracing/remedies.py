"""What a refusal tells the user to do, where several refusals share the advice."""

#: The remedy for whatever dpgrad cannot split by record. It follows a more specific one, if there is one.
ONE_BY_ONE = (
    "With make_private(max_physical_batch_size=1), any model and loss train exactly: each record then has a pass of "
    "its own, which takes several times as long as a batched step, and far longer for a small model. "
    "With a privacy_unit, that needs max_rows=1, or a dataset with one item for each unit."
)
#: The same, where the records have been seen to meet.
ONE_BY_ONE_FOR_TOTALS = f"{ONE_BY_ONE} What is now computed over the batch is then computed over one record."
#: For a computation in which the records are meant to meet.
COUPLED = (
    "Such a loss really couples the records, so none has a gradient of its own to clip. One record in each piece would "
    "change its meaning rather than fix it, since each record would meet only itself."
)
#: For a refusal that has no remedy of its own.
DEFAULT_REMEDY = (
    "In a batch, the records must stay on the axis that batch_first declares, and meet only in the final mean or sum. "
    f"{ONE_BY_ONE_FOR_TOTALS}"
)
