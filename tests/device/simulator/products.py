"""Matrix products and convolutions: their arithmetic by type, TF32, and `out_dtype`."""

import math

import torch

from tests.device.simulator import counts
from tests.device.simulator.registry import stand_ins
from tests.device.simulator.settings import settings

aten = torch.ops.aten

#: The places of each product's factors among its arguments.
_MATRICES = {"mm": (0, 1), "bmm": (0, 1), "addmm": (1, 2), "baddbmm": (1, 2), "addbmm": (1, 2)}
_MATRICES["_addmm_activation"] = (1, 2)
_VECTORS = {"mv": (0, 1), "addmv": (1, 2), "dot": (0, 1), "vdot": (0, 1)}  # These never use TF32.
_CONVOLUTIONS = {"convolution": (0, 1), "convolution_backward": (0, 1, 2)}
_FACTORS = _MATRICES | _VECTORS | _CONVOLUTIONS
_BITS_THAT_TF32_DROPS = 13


def type_name(dtype):
    return str(dtype).removeprefix("torch.")


def _factors(name, args):
    return [args[place] for place in _FACTORS.get(name.removesuffix("_"), ())]


def _uses_tf32(name, factors):
    if not factors or factors[0].dtype is not torch.float32 or name.removesuffix("_") in _VECTORS:
        return False
    flags = torch.backends.cudnn.conv if name in _CONVOLUTIONS else torch.backends.cuda.matmul
    return flags.fp32_precision == "tf32"


def _cut_to_tf32(tensor):
    """Drop the low bits. A GPU may round them instead, which errs half as much."""
    return (tensor.view(torch.int32) & -(2**_BITS_THAT_TF32_DROPS)).view(torch.float32)


def in_working_precision(name, args):
    """Return the arguments as the multipliers would see them."""
    if not _uses_tf32(name, _factors(name, args)):
        return args
    places = _FACTORS[name.removesuffix("_")]
    return [_cut_to_tf32(value) if place in places else value for place, value in enumerate(args)]


def check(op, name, args):
    """Raise for the products that the CPU's stand-in could compute, but the device cannot."""
    factors = _factors(name, args)
    if factors and not (factors[0].is_floating_point() or factors[0].is_complex()):
        raise NotImplementedError(f"\"{name}\" not implemented for '{factors[0].dtype}' on this device")
    if not factors or not op._overloadname.startswith("dtype"):
        return
    if not settings.out_dtype:
        raise NotImplementedError(f"Could not run '{op}' on this device.")
    left, right = factors
    out_dtype = next(value for value in args if isinstance(value, torch.dtype))
    if left.dtype != right.dtype:
        raise RuntimeError(f"Expected both factors to have one dtype, but got {left.dtype} and {right.dtype}")
    if out_dtype != left.dtype and not (out_dtype is torch.float32 and left.dtype in (torch.float16, torch.bfloat16)):
        raise RuntimeError("out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs")


def _convolution_operations(inputs, weight, outputs, transposed):
    return 2 * (inputs if transposed else outputs).numel() * math.prod(weight.shape[1:])


def count(name, args, result):
    factors = _factors(name, args)
    if not factors:
        return
    if name == "convolution":
        operations = _convolution_operations(args[0], args[1], result, transposed=args[6])
    elif name == "convolution_backward":
        wanted = sum(args[10][:2])
        operations = wanted * _convolution_operations(args[1], args[2], args[0], transposed=args[7])
    else:
        left, right = factors
        operations = 2 * left.numel() * (right.shape[-1] if right.ndim > 1 else 1)
    counts.add_product("tf32" if _uses_tf32(name, factors) else type_name(factors[0].dtype), operations)


def _with_out_dtype(product):
    """Products of half-precision numbers are exact in float32, so widening first gives what the tensor cores do."""

    def stand_in(*args, out=None, **scales):
        *tensors, dtype = args
        result = product(*[tensor.to(dtype) for tensor in tensors], **scales)
        if out is None:
            return result
        if out.dtype != dtype:
            raise RuntimeError("out_dtype must be the same as the dtype of the provided out tensor")
        return out.resize_(result.shape).copy_(result) if out.shape != result.shape else out.copy_(result)

    return stand_in


def _histc(values, *options):
    """CUDA counts integers too, as transformers' experts ask it to before their grouped product."""
    return aten.histc.default(values.double(), *options).to(values.dtype)


def register():
    stand_ins[aten.histc.default] = _histc
    for product in (aten.mm, aten.bmm, aten.addmm, aten.baddbmm):
        stand_ins[product.dtype] = stand_ins[product.dtype_out] = _with_out_dtype(product.default)
