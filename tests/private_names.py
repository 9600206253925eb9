"""Finding private torch names in source code.

A name is found if it is reached through an import of torch, as in `torch._C.x`. Source code does not say what type
`x` has in `x._version`, so such an attribute, or a string, is found if one of torch's common objects has it.
"""

import ast
import re
from functools import cache

import torch
from torch import nn
from torch.utils.data import DataLoader

# Private names of objects that take a process group or a compiler to make.
OF_WRAPPERS = {"_orig_mod", "_delay_all_reduce_params", "_local_tensor", "_get_fsdp_state", "_fsdp_param_group"}
# A GradScaler looks for this on an optimizer, and no optimizer has it by default.
SCALER_HANDSHAKE = "_step_supports_amp_scaling"
# A named tuple's public methods, which `PackedSequence` has too.
OF_NAMED_TUPLES = {"_make", "_replace", "_fields", "_asdict"}
PRIVATE_PREFIXES = ("_saved_", "_raw_saved_", "_foreach_")


def is_private(name):
    return re.match(r"_[A-Za-z]", name) is not None and name not in OF_NAMED_TUPLES


@cache
def private_attributes():
    weight = nn.Parameter(torch.ones(1))
    objects = [
        weight,
        weight.untyped_storage(),
        weight.exp().grad_fn,
        torch.ops.aten.add.Tensor,
        nn.BatchNorm1d(1),
        nn.parallel.DistributedDataParallel,
        torch.optim.SGD([weight]),
        torch.amp.GradScaler("cpu"),
        torch.distributions.Normal(0.0, 1.0),
        DataLoader([0]),
    ]
    return {name for each in objects for name in dir(each) if is_private(name)} | OF_WRAPPERS | {SCALER_HANDSHAKE}


def is_private_attribute(name):
    return name in private_attributes() or name.startswith(PRIVATE_PREFIXES)


def is_operator(name):
    return hasattr(torch.ops.aten, name) or hasattr(torch.ops.aten, f"{name}_")


def words_in_strings(tree):
    """Yield (line, word) for each private name in a string that is not a docstring."""
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings:
            yield from ((node.lineno, word) for word in node.value.split() if is_private(word))


def imports(tree):
    """Yield (line, the name that is bound, the full dotted path) for each import."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield node.lineno, alias.asname or alias.name.partition(".")[0], alias.name
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                yield node.lineno, alias.asname or alias.name, f"{node.module}.{alias.name}"


def root_of(node):
    """Return "a" for the expression `a.b[0].c`, or None if it does not start with a name."""
    while isinstance(node, (ast.Attribute, ast.Subscript)):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


def members_of(definition):
    """Yield (line, name) for each method and class attribute that a class defines."""
    for node in definition.body:
        if isinstance(node, ast.FunctionDef):
            yield node.lineno, node.name
        elif isinstance(node, ast.Assign):
            yield from ((node.lineno, target.id) for target in node.targets if isinstance(target, ast.Name))
        elif isinstance(node, ast.AnnAssign):
            yield node.lineno, node.target.id


def is_on_own_class(node):
    return isinstance(node.value, ast.Name) and node.value.id in ("self", "cls", "other")


def private_torch_names(source, *, operators=True):
    """Return {(line, name)} for each private torch name in `source`; in strings, ATen's only with `operators`."""
    tree = ast.parse(source)
    found = set()

    from_torch = set()
    for line, bound, path in imports(tree):
        parts = path.split(".")
        if parts[0] == "torch":
            found.update((line, part) for part in parts if is_private(part))
        if parts[0] == "torch" or "torch_private" in parts:
            from_torch.add(bound)

    # The file's own classes may happen to use the same names as torch's.
    own = set()
    for definition in (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)):
        if any(root_of(base) in from_torch for base in definition.bases):
            found.update((line, name) for line, name in members_of(definition) if is_private_attribute(name))
        else:
            own.update(name for _, name in members_of(definition))
    attributes = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute) and is_private(node.attr)]
    own.update(node.attr for node in attributes if is_on_own_class(node) and isinstance(node.ctx, ast.Store))

    for node in attributes:
        is_own = is_on_own_class(node) and node.attr in own
        if root_of(node) in from_torch or (is_private_attribute(node.attr) and not is_own):
            found.add((node.lineno, node.attr))
    for line, word in words_in_strings(tree):
        is_wanted = operators if is_operator(word) else is_private_attribute(word)
        if is_wanted and word not in own:
            found.add((line, word))
    return found
