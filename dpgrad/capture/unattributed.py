"""The refusal of a gradient that has reached a parameter by a way that dpgrad did not capture."""

from dpgrad.tracing.remedies import ONE_BY_ONE


def unattributed_gradient(name: str, is_scripted: bool) -> str:
    """Return why the parameter `name` has got an ordinary gradient, as far as that is known, and what to do."""
    if is_scripted:
        cause = (
            "It is inside TorchScript, which dpgrad cannot see into. Use the nn.Module that it was made from, or "
            "add a rule with dpgrad.register_grad_sampler to a layer around it."
        )
    else:
        cause = (
            "If its layer passes it to a custom autograd.Function or to TorchScript, add a rule with "
            "dpgrad.register_grad_sampler. If its input comes from a raw kernel, use dpgrad.keeps_records_apart on "
            "that kernel's autograd.Function or on a layer without trainable parameters around it. If it is in a "
            "penalty, add that to the records' loss before backward(), or pass it to optimizer.add_penalty(). "
            "Otherwise it is used on a tensor that did not enter through the model's arguments."
        )
    return f"{name} received a gradient that cannot be attributed to records. {cause} {ONE_BY_ONE}"
