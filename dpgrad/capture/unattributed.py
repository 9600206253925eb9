"""Judging a gradient that has reached a parameter by a way that dpgrad did not capture."""

from typing import Any

from torch import Tensor

from dpgrad.capture.autograd_graph import history
from dpgrad.capture.lone.gradients import take_ordinary_gradient
from dpgrad.capture.parameters import TrackedParameter
from dpgrad.capture.passes import running_pass
from dpgrad.tracing.remedies import ONE_BY_ONE

_SCRIPTED = (
    "It is inside TorchScript, which dpgrad cannot see into. Use the nn.Module that it was made from, or add a rule "
    "with dpgrad.register_grad_sampler to a layer around it."
)
_IN_FUNCTION = (
    "It is given to the custom autograd.Function {}, which dpgrad cannot see into. Add a rule for its layer with "
    "dpgrad.register_grad_sampler."
)
_IN_CHECKPOINT = (
    "The loss goes through a reentrant checkpoint. If that is given rows of no record, such as a GAN's fakes, pass "
    "use_reentrant=False."
)
_PENALTY = "If it is in a penalty, add that to the records' loss, or pass it to optimizer.add_penalty()."
_UNFOLLOWED = (
    "If its input comes from a raw kernel, use dpgrad.keeps_records_apart on that kernel's autograd.Function or on a "
    "layer without trainable parameters around it. If a scripted or custom function hides the call, add a rule for "
    "its layer with dpgrad.register_grad_sampler. Otherwise pass its input as an argument of the model."
)


def judge_ordinary_gradient(tracked: TrackedParameter, leaf: Tensor, grad: Tensor) -> None:
    """Take the ordinary `grad` of `leaf` if it is a lone record's. Otherwise refuse it, with its cause if known."""
    if take_ordinary_gradient(tracked, leaf, grad):
        return
    cause = _cause(tracked, leaf)
    tracked.refuse(f"{tracked.name} received a gradient that cannot be attributed to records. {cause} {ONE_BY_ONE}")


def _cause(tracked: TrackedParameter, leaf: Tensor) -> str:
    if tracked.is_scripted:
        return _SCRIPTED
    backward_pass = running_pass()
    if backward_pass is None:
        return f"backward() was called on a loss that dpgrad did not see come from them. {_PENALTY} {_UNFOLLOWED}"
    for root in backward_pass.roots:
        for node in history(root):
            if _is_users_function(node) and _is_given(node, leaf):
                return _IN_FUNCTION.format(node.name().removesuffix("Backward"))
    unseen = "It is used where dpgrad did not see the records."
    if any(node.name() == "CheckpointFunctionBackward" for root in backward_pass.roots for node in history(root)):
        unseen = f"{unseen} {_IN_CHECKPOINT}"
    return f"{unseen} {_PENALTY} {_UNFOLLOWED}"


def _is_users_function(node: Any) -> bool:
    """Return whether an autograd node is that of a custom Function, other than dpgrad's own and a checkpoint's."""
    is_custom = hasattr(node, "needs_input_grad")
    return is_custom and not node.name().startswith(("_", "CheckpointFunction"))


def _is_given(node: Any, leaf: Tensor) -> bool:
    """Return whether an input of `node` is `leaf`, or is computed from it without any captured call."""
    for input_node, _ in node.next_functions:
        earlier = [] if input_node is None else list(history(input_node))
        has_taps = any(hasattr(each, "tapped_rows") for each in earlier)
        if not has_taps and any(getattr(each, "variable", None) is leaf for each in earlier):
            return True
    return False
