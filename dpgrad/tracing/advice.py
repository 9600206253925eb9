"""Recognising the usual reasons why records mix, so that a refusal can name its remedy.

This decides only what an error says, never whether there is one.
"""

from dataclasses import replace

from dpgrad.tracing.operation import Input, Operation
from dpgrad.tracing.remedies import COUPLED, ONE_BY_ONE, ONE_BY_ONE_FOR_TOTALS
from dpgrad.tracing.scope import current, user_frame, where
from dpgrad.tracing.storage import SCRAMBLED
from dpgrad.tracing.tags import Mixed, Pooled, Rows

_WRONG_AXIS = "If that axis is not meant to hold the records, check `dim` and batch_first."
_PAIRWISE = (
    "That compares each record with the others, as a contrastive (InfoNCE), ranking or Cox loss does. "
    f"{COUPLED} Put a record's negatives or pairs into its own item of the dataset, or take them from public data. "
    "For survival times, use a discrete-time or parametric likelihood. "
    "If the records are not meant to meet, check batch_first, and that [B, 1] does not broadcast against [B]."
)
_OVER_A_RISK_SET = (
    "That weighs each record against the others, as Cox's partial likelihood or a listwise ranking loss does. "
    f"{COUPLED} For survival times, use a discrete-time or parametric likelihood, which has a term for each record. "
    "For ranking, put a whole list into one item of the dataset. "
    f"{_WRONG_AXIS}"
)
_MIXUP = (
    f"That pairs each record with another, as mixup, CutMix or a loss on pairs from the batch does. {COUPLED} "
    "Mix or pair a record with its own augmentations, or with public data. "
    "If the records are not meant to meet, keep all tensors in the same order."
)
_KEPT = (
    "The values come from different batches, as with a queue of negatives or a hidden state that is carried over. "
    "Compute each step's loss from its own records alone, and take shared negatives from public data."
)
_WITH_OTHER_ROWS = (
    "That puts rows of no record, such as a GAN's fakes, among the records' own. Call the model on the records and on "
    "those rows separately, and add the two mean losses."
)
_BROADCAST = (
    "The predictions and the targets have different shapes, such as [B, 1] and [B], so each prediction is compared "
    "with every record's target. Give them the same shape."
)
_ATTENTION = (
    "The attention runs across the records, so it has probably been given them on the axis of its sequence. "
    "Build the layer with batch_first=True, or transpose its input."
)
_CONVOLUTION = (
    "The records are on the axis of its channels or positions, as when the input has no axis for channels, or when "
    f"groups give each record a kernel of its own. Keep them on axis 0. {ONE_BY_ONE}"
)
_TWO_STAGES = (
    "A two-stage detector joins the proposals of all images, and divides its losses by their total number. "
    f"{ONE_BY_ONE_FOR_TOTALS}"
)
_ROUTER = (
    "A router's load-balancing loss multiplies means over the tokens of all records. Turn it off (in Hugging Face, "
    f"with output_router_logits=False), or compute it over each record's tokens. {ONE_BY_ONE_FOR_TOTALS}"
)
_PRODUCT = (
    "That is a product of two totals, as in a router's load-balancing loss. Take both within each record, multiply "
    f"them there, and then take the mean. {ONE_BY_ONE_FOR_TOTALS}"
)
_MONAI_BATCH = (
    "MONAI's losses pool the batch if they are built with batch=True. With batch=False, each record has a term of its "
    f"own. {ONE_BY_ONE_FOR_TOTALS}"
)
_RATIO = (
    "That is a ratio over the whole batch, as in a batch Dice loss or a mean over a mask. Add up and divide within "
    f"each record, and then take the mean. {ONE_BY_ONE_FOR_TOTALS}"
)
_ROOT = (
    "That is the root of a total, as in RMSE. Train on the mean square, which has the same minimum, or take the root "
    f"within each record and then the mean. {ONE_BY_ONE_FOR_TOTALS}"
)
_AFTER_THE_MEAN = (
    'Apply that function to each record\'s own term, as from reduction="none", and take the mean last. '
    f"{_WRONG_AXIS} {ONE_BY_ONE_FOR_TOTALS}"
)
_STATISTIC = (
    "That is a statistic of the whole batch. Take it within each record, or use a constant from public data. "
    f"{_WRONG_AXIS} {ONE_BY_ONE_FOR_TOTALS}"
)
_NORM = (
    "That is a norm over the whole batch, as in RMSE or a correlation across the records. Give it a `dim` within each "
    f"record, and then take the mean. A correlation has no such form. {ONE_BY_ONE_FOR_TOTALS}"
)
_SELECTION = (
    "That picks among the values of all records, as hard-example mining does. Pick within each record, or keep the "
    f"terms that are above a fixed threshold. {_WRONG_AXIS} {ONE_BY_ONE_FOR_TOTALS}"
)
_COVARIANCE = (
    f"That is a function of a covariance across the records, as in VICReg, Barlow Twins or CORAL. {COUPLED} "
    "If each record has several rows, such as tokens or views, take the covariance over those."
)

_PRODUCTS = frozenset({"mm", "bmm", "addmm", "baddbmm"})
_DISTANCES = ("cdist", "pdist", "euclidean_dist")
_SCANS = ("cumsum", "logsumexp", "logcumsumexp", "softmax")
_STATISTICS = frozenset({"max", "min", "amax", "amin", "std", "var", "std_mean", "var_mean", "median"})
_KEEPS_FROM_ZERO = frozenset({"clamp", "clamp_min", "maximum"})
_DETECTION_OPERATORS = frozenset(
    f"torchvision::{name}" for name in ("roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool")
)
_ROUTER_WORDS = ("load_balanc", "loadbalanc", "aux_loss", "auxiliary_loss")


def with_advice(call: Operation, inputs: list[Input], tag: Mixed) -> Mixed:
    """Return `tag` with a remedy, if the call is where records first mix and does so in a known way."""
    if tag.unknown and call.operator.full_name in _DETECTION_OPERATORS:
        return replace(tag, remedy=_TWO_STAGES)  # No declaration could describe these.
    has_mixed_before = any(isinstance(given.tag, Mixed) for given in inputs)
    if has_mixed_before or tag is SCRAMBLED:
        return tag
    if _takes_distances_between_records(call, inputs):  # Some of these have no rule, but need none to be understood.
        return Mixed(f"`{call.operator.name}` in {where()} combines values of different records", remedy=_PAIRWISE)
    if tag.remedy is not None:
        return tag
    return replace(tag, remedy=_by_caller(inputs) or _by_totals(call, inputs) or _by_rows(call, inputs))


def is_called_by_monai() -> bool:
    """Return whether one of MONAI's losses is making the running call."""
    frame = user_frame()
    # MONAI's tensor class gets a call first, and makes it again.
    while frame is not None and frame.f_globals.get("__name__", "").startswith(("monai.data", "dpgrad.", "torch.")):
        frame = frame.f_back
    return frame is not None and frame.f_globals.get("__name__", "").startswith("monai.losses")


def _are_rows_of_matrices(inputs: list[Input]) -> bool:
    """Return whether each input has its records on one of its last two axes, and not on an axis of batches."""
    for given in inputs:
        if not isinstance(given.tag, Rows) or given.tag.guess or given.tag.axis is None:
            return False
        if given.tag.axis < given.tensor.ndim - 2:
            return False
    return True


def _takes_distances_between_records(call: Operation, inputs: list[Input]) -> bool:
    operator = call.operator
    if not operator.full_name.startswith("aten::") or not any(word in operator.name for word in _DISTANCES):
        return False
    return (len(inputs) > 1 or "pdist" in operator.name) and _are_rows_of_matrices(inputs)


def _by_caller(inputs: list[Input]) -> str | None:
    """Return the remedy for a library's loss, which the user can configure but not rewrite."""
    frame = user_frame()
    function = "" if frame is None else frame.f_code.co_name.lower()
    if any(word in function for word in _ROUTER_WORDS):
        return _ROUTER
    uses_total = any(isinstance(given.tag, Pooled) for given in inputs)
    return _MONAI_BATCH if uses_total and is_called_by_monai() else None


def _by_totals(call: Operation, inputs: list[Input]) -> str | None:
    """Return the remedy for a call that uses a total over the records as anything but a loss."""
    name = call.operator.name
    totals = [given for given in inputs if isinstance(given.tag, Pooled)]
    if not totals:
        return None
    if any(map(_is_covariance, totals)):
        return _COVARIANCE
    is_divisor = (name == "div" and totals[-1].name == "other") or name in _KEEPS_FROM_ZERO
    if is_divisor and _is_count(totals[-1]):
        return _RATIO
    if len(totals) < len(inputs):
        return _STATISTIC
    if name in ("div", "reciprocal"):
        return _RATIO
    if name in ("mul", "dot"):
        return _PRODUCT
    is_root = name == "sqrt" or (name == "pow" and call.numbers == [0.5])
    return _ROOT if is_root else _AFTER_THE_MEAN


def _is_count(total: Input) -> bool:
    return isinstance(total.tag, Pooled) and total.tag.terms is not None


def _is_covariance(total: Input) -> bool:
    """Return whether `total` is a matrix product that has added up over the records, as in `z.T @ z`."""
    is_matrix = total.tensor.ndim == 2 and min(total.tensor.shape) > 1
    return is_matrix and isinstance(total.tag, Pooled) and total.tag.reason.startswith(("`mm`", "`bmm`"))


def _by_rows(call: Operation, inputs: list[Input]) -> str | None:
    """Return the remedy for a call in which the rows of different records meet."""
    name = call.operator.name
    with_rows = [(given, given.tag) for given in inputs if isinstance(given.tag, Rows) and not given.tag.guess]
    if not with_rows:
        return None
    if len({rows.batch.whole for _, rows in with_rows if rows.batch.whole.piece is not None}) > 1:
        return _KEPT
    layer = current.scope.layers[-1] if current.scope is not None and current.scope.layers else ""
    is_attention = name in _PRODUCTS or "attention" in name
    if is_attention and layer.endswith("(MultiheadAttention)"):
        return _ATTENTION
    if name in _PRODUCTS and len(with_rows) > 1 and _are_rows_of_matrices(inputs):
        return _PAIRWISE
    if name == "cat" and current.scope is None and len(inputs) < len(call.get("tensors")):
        return _WITH_OTHER_ROWS
    if name == "convolution":
        return _CONVOLUTION
    if name in _STATISTICS:
        return _STATISTIC
    if name == "linalg_vector_norm":
        return _NORM
    if name == "topk":
        return _SELECTION
    if name == "mean":  # The records have different numbers of rows.
        return _RATIO
    if name in ("roll", "flip"):
        return _MIXUP
    if name.endswith(_SCANS) and with_rows[0][0].tensor.is_floating_point():
        return _OVER_A_RISK_SET
    is_loss = name.endswith("_loss")
    return _by_lined_up_rows(with_rows, is_loss) if call.operator.pointwise or is_loss else None


def _by_lined_up_rows(with_rows: list[tuple[Input, Rows]], is_loss: bool) -> str | None:
    """Return the remedy for an elementwise call whose arguments do not have the same record in the same place."""
    with_axis = [(given, rows) for given, rows in with_rows if rows.axis is not None]
    axes_from_end = {given.tensor.ndim - (rows.axis or 0) for given, rows in with_axis}
    if len(axes_from_end) > 1:
        return _BROADCAST if is_loss else _PAIRWISE
    has_same_slots = len(with_axis) > 1 and len({rows.inner for _, rows in with_axis}) == 1
    return _MIXUP if has_same_slots else None
