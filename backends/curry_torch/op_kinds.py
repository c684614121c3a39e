"""PyTorch's functions in the neutral trace's terms."""

from functools import cache
from typing import Any, NamedTuple

from curry_core.trace import Kind

_NAMES = {
    Kind.MATMUL: "linear bilinear matmul mm bmm addmm baddbmm einsum mv dot tensordot spmm _sparse_mm _grouped_mm",
    Kind.CONVOLUTION: "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d",
    Kind.EMBEDDING: "embedding embedding_bag",
    Kind.RECURRENT: "lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell",
    Kind.ATTENTION: "scaled_dot_product_attention multi_head_attention_forward",
    Kind.NORM: "layer_norm group_norm instance_norm rms_norm",
    Kind.BATCH_NORM: "batch_norm",
    Kind.DROPOUT: "dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout",
    Kind.CROSS_ENTROPY: "cross_entropy",
    Kind.NLL: "nll_loss",
    Kind.KL: "kl_div ctc_loss",
    Kind.BCE: "binary_cross_entropy",
    Kind.BCE_LOGITS: "binary_cross_entropy_with_logits multilabel_soft_margin_loss",
    Kind.REGRESSION: "mse_loss l1_loss smooth_l1_loss huber_loss",
    Kind.SOFTMAX: "softmax",
    Kind.LOG_SOFTMAX: "log_softmax",
    Kind.LOGSUMEXP: "logsumexp",
    Kind.SIGMOID: "sigmoid",
    Kind.LOG_SIGMOID: "log_sigmoid",
    Kind.TANH: "tanh",
    Kind.RELU: "relu relu6",
    Kind.SMOOTH_RELU: "gelu silu leaky_relu elu mish",
    Kind.LOG: "log",
    Kind.RESHAPE: "view reshape flatten unflatten squeeze unsqueeze view_as reshape_as ravel",
    Kind.TRANSPOSE: "transpose permute t T mT swapaxes movedim",
    Kind.COPY: "to type type_as float double half bfloat16 long int byte bool cpu cuda clone contiguous pin_memory",
    Kind.INDEX: "getitem gather index_select take_along_dim narrow select split chunk unbind",
    Kind.JOIN: "cat concat concatenate stack hstack vstack",
    Kind.ARITHMETIC: "add sub mul div where masked_fill",
    Kind.COMPARE: "eq ne gt ge lt le",
    Kind.REDUCE: "mean sum std var norm linalg_norm linalg_vector_norm",
    Kind.ONE_HOT: "one_hot",
    Kind.CUT: "detach data round floor ceil sign trunc argmax argmin",
    Kind.ROUTE: "topk nonzero",
    Kind.CONSTANT: "zeros ones full empty eye arange linspace zeros_like ones_like full_like empty_like new_zeros "
    "new_ones new_full new_empty",
    Kind.RANDOM: "rand randn rand_like randn_like randint randint_like uniform normal multinomial exponential",
    Kind.BERNOULLI: "bernoulli",
    Kind.PERMUTATION: "randperm",
}
KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}
_ALIASES = {
    "truediv": "div",
    "true_divide": "div",
    "divide": "div",
    "multiply": "mul",
    "subtract": "sub",
    "rsub": "sub",
}
_OPERATORS = ("add", "sub", "mul", "truediv", "div", "matmul", "pow")

# The value of a boolean mask that lets a position be seen.
MASK_SHOWS = {"scaled_dot_product_attention": True, "multi_head_attention_forward": False, "masked_fill": False}
ESCAPES = frozenset({"item", "tolist", "numpy", "array", "to_float"})
REWRAPS = frozenset({"tensor", "as_tensor", "from_numpy", "new_tensor"})
WITH_ATTRIBUTES = frozenset(
    {Kind.DROPOUT, Kind.BATCH_NORM, Kind.SOFTMAX, Kind.LOG_SOFTMAX, Kind.LOGSUMEXP, Kind.CROSS_ENTROPY, Kind.NLL}
    | {Kind.KL, Kind.CONVOLUTION, Kind.MATMUL, Kind.RECURRENT, Kind.REGRESSION, Kind.BCE, Kind.BCE_LOGITS}
)


class Function(NamedTuple):
    name: str
    kind: Kind
    in_place: bool = False
    matters_without_result: bool = False
    writes: bool = False  # in place, or by setting an attribute


@cache
def describe(function: Any) -> Function:
    raw = getattr(function, "__name__", "call")
    if raw in ("__get__", "__set__"):
        raw = ("set_" if raw == "__set__" else "") + getattr(function.__self__, "__name__", "attribute")
    name, is_operator = ("to_float" if raw == "__float__" else raw.strip("_")), raw.startswith("__")
    in_place = raw == "__setitem__" or (raw.endswith("_") and not is_operator)
    if is_operator and name[1:] in _OPERATORS and name[0] in "ir":
        name, in_place = name[1:], name[0] == "i"
    if name == "grad" and getattr(function, "__module__", "") == "torch.autograd":
        name = "autograd_grad"
    name = _ALIASES.get(name, name)
    matters = in_place or name in ESCAPES or name in ("set_grad", "set_data", "set_requires_grad", "set_grad_enabled")
    return Function(name, KINDS.get(name, Kind.OTHER), in_place, matters, in_place or name.startswith("set_"))


def argument(args: tuple, kwargs: dict, index: int, name: str, default: Any = None) -> Any:
    return args[index] if len(args) > index else kwargs.get(name, default)


def attributes(function: Function, args: tuple, kwargs: dict) -> dict[str, Any]:
    kind, rank = function.kind, getattr(args[0], "ndim", 0) if args else 0
    if kind is Kind.DROPOUT:
        return {"active": bool(argument(args, kwargs, 2, "training", kwargs.get("train", True)))}
    if kind is Kind.BATCH_NORM:
        tracks = argument(args, kwargs, 1, "running_mean") is not None
        return {"active": bool(argument(args, kwargs, 5, "training")) and tracks, "takes": (1, _length(args, 1, 0))}
    if kind in (Kind.SOFTMAX, Kind.LOG_SOFTMAX, Kind.LOGSUMEXP):
        axis = argument(args, kwargs, 1, "dim", kwargs.get("axis"))
        implicit = 0 if rank in (0, 1, 3) else 1
        return {"axis": axis if isinstance(axis, int) else implicit if axis is None else -1}
    if kind is Kind.CONVOLUTION:
        groups = argument(args, kwargs, 6, "groups", 1)
        channels = _length(args, 1, 0) if "transpose" in function.name else _length(args, 1, 1) * groups
        return {"takes": (1 - args[1].ndim, channels)} if len(args) > 1 else {}
    if kind is Kind.MATMUL:
        if function.name == "linear":
            return {"takes": (-1, _length(args, 1, -1))}
        return {"contracts": _contracted_axes(function.name, args)}
    if kind is Kind.RECURRENT:
        return {}
    found = {"mean": kwargs.get("reduction", "mean") in ("mean", "batchmean")}
    if kind is Kind.KL:
        return found | {"log_target": kwargs.get("log_target", function.name != "kl_div")}
    return found | ({"axis": 1 if rank > 1 else 0} if kind in (Kind.CROSS_ENTROPY, Kind.NLL) else {})


def _contracted_axes(name: str, args: tuple) -> dict[int, int]:
    """For each operand of a product, the one axis that is summed over, from the end."""
    if name in ("matmul", "mm", "bmm") and len(args) == 2 and args[1].ndim > 1:
        return {0: -1, 1: -2}
    if name != "einsum" or not isinstance(args[0], str) or "->" not in args[0]:
        return {}
    terms, _, kept = args[0].replace(" ", "").partition("->")
    summed = [[i - len(term) for i, letter in enumerate(term) if letter not in kept] for term in terms.split(",")]
    return {index: axes[0] for index, axes in enumerate(summed) if len(axes) == 1}


def _length(args: tuple, index: int, axis: int) -> int:
    return args[index].shape[axis] if len(args) > index and args[index] is not None else 0


def built_in_dropout(function: Function, args: tuple, kwargs: dict) -> bool | None:
    """Whether the dropout inside an attention or recurrent function is active. None where it has none."""
    if function.name == "scaled_dot_product_attention":
        return True if argument(args, kwargs, 4, "dropout_p", 0) > 0 else None
    if function.name == "multi_head_attention_forward":
        return bool(argument(args, kwargs, 13, "training", True)) if argument(args, kwargs, 10, "dropout_p") else None
    if function.kind is Kind.RECURRENT and len(args) == 9:
        packed = not isinstance(args[3], bool)
        layers, rate, training = args[4 + packed : 7 + packed]
        return bool(training) if rate and layers > 1 else None
    return None
