"""Graph analysis for `fold`: find the layers whose weights a model's outputs are proportional to."""

import copy
import inspect
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx, nn

from tailwise.utils.errors import InputError

OUTPUT_KEYS = ("logits", "out", "aux")
"""The keys of the class outputs in a mapping that a model returns."""

_AFFINE_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
# These are positively homogeneous in their first argument: f(α·x) = α·f(x) for α > 0.
_HOMOGENEOUS_MODULES = (
    *(nn.Identity, nn.Dropout, nn.Flatten, nn.ReLU, nn.Upsample),
    *(nn.AdaptiveAvgPool2d, nn.AdaptiveMaxPool2d, nn.AvgPool2d, nn.MaxPool2d),
    *(nn.AdaptiveAvgPool3d, nn.AvgPool3d),
)
_HOMOGENEOUS_CALLS = (
    *("view", "reshape", "flatten", "squeeze", "contiguous", "permute", "transpose", "float"),
    *("mean", "sum", "max", "amax", operator.getitem, operator.truediv),
    *(torch.flatten, torch.squeeze, torch.mean, F.interpolate, F.adaptive_avg_pool2d, F.avg_pool2d),
)
_MAX_BRANCH_COUNT = 8


class _LeafContainerError(Exception):
    """The search reached a container that was traced as a leaf. The argument is that module."""


def find_output_layers(model: nn.Module) -> list[nn.Module]:
    """Find the affine layers such that scaling their parameters by α scales the outputs by α, or raise `InputError`.

    The search follows the traced data flow, because the last layer declared need not be the last one executed.
    """
    layers: list[nn.Module] = [model] if isinstance(model, _AFFINE_LAYERS) else []
    expanded_modules: list[nn.Module] = []
    while not layers:
        try:
            layers = _search_graph(model, _trace_head(model, expanded_modules))
        except _LeafContainerError as error:
            expanded_modules.append(error.args[0])
    parameters = [parameter for _, parameter in model.named_parameters(remove_duplicate=False)]
    for layer in layers:
        if not _is_proportional_to_parameters(layer):
            raise _build_error(f"the output of the last layer, a {type(layer).__name__}, is not linear in its weights")
        if sum(parameter is layer.weight for parameter in parameters) > 1:
            raise _build_error("the last layer shares its weights with another layer")
    return layers


@torch.no_grad()
def scale_layer(layer: nn.Module, factor: float) -> None:
    """Multiply a layer's weight and bias by `factor`, in place."""
    for name, parameter in layer.named_parameters(recurse=False):
        if name in ("weight", "bias"):
            parameter.mul_(factor)


def _build_error(reason: str) -> InputError:
    return InputError(f"Cannot fold alpha: {reason}. Keep the model from multiply_output for inference.")


def _search_graph(model: nn.Module, graph: fx.Graph) -> list[nn.Module]:
    """Search backwards from the output, through homogeneous operations and sums, for affine layers."""
    output: Any = graph.output_node().args[0]
    pending = [output[key] for key in OUTPUT_KEYS if key in output] if isinstance(output, dict) else [output]
    scaled_inputs: dict[fx.Node, list[Any]] = {graph.output_node(): list(pending)}
    layers: list[nn.Module] = []
    while pending:
        node = pending.pop()
        if not isinstance(node, fx.Node):
            raise _build_error(
                f"a term of the output has the type {type(node).__name__}, and comes from no linear layer"
            )
        if node in scaled_inputs:
            continue
        operation = model.get_submodule(str(node.target)) if node.op == "call_module" else node.target
        if isinstance(operation, _AFFINE_LAYERS):
            if sum(other.target == node.target for other in graph.nodes) > 1:
                raise _build_error(f"the last layer, {node.target}, is called more than once")
            layers.append(operation)
            scaled_inputs[node] = []
        elif operation is operator.add:
            scaled_inputs[node] = list(node.args)
        elif operation is torch.stack:
            scaled_inputs[node] = node.all_input_nodes
        elif operation is operator.mul:  # Scaling either factor scales the product.
            scaled_inputs[node] = [max(node.all_input_nodes, key=lambda factor: factor.op == "call_module")]
        elif isinstance(operation, _HOMOGENEOUS_MODULES) or operation in _HOMOGENEOUS_CALLS:
            scaled_inputs[node] = [node.args[0]]
        elif isinstance(operation, nn.Module) and any(operation.children()):
            raise _LeafContainerError(operation)
        else:
            name = (
                type(operation).__name__
                if isinstance(operation, nn.Module)
                else getattr(operation, "__name__", operation)
            )
            raise _build_error(f"the output comes from {name}, not from a linear layer")
        pending += scaled_inputs[node]
    for node in scaled_inputs:
        for user in node.users:
            is_shape_query = user.target in ("size", "dim") or (user.target is getattr and user.args[1] == "shape")
            if not is_shape_query and scaled_inputs.get(user, []).count(node) != _count_uses(user, node):
                raise _build_error(f"the last layer's output is also an input of {user.name}")
    if not layers:
        raise _build_error(f"the model returns none of the keys {OUTPUT_KEYS}")
    return layers


def _count_uses(user: fx.Node, node: fx.Node) -> int:
    arguments: list[fx.Node] = []
    fx.map_arg((user.args, user.kwargs), arguments.append)
    return arguments.count(node)


@torch.no_grad()
def _is_proportional_to_parameters(layer: nn.Module) -> bool:
    """Test numerically that scaling `weight` and `bias` scales the output. A subclass can override `forward`."""
    if "weight" not in layer._parameters:
        return False
    probe: Any = copy.deepcopy(layer).to_empty(device="cpu").double().eval()
    generator = torch.Generator().manual_seed(0)
    for parameter in probe.parameters():
        parameter.normal_(generator=generator)
    if isinstance(probe, nn.Linear):
        shape = [2, probe.in_features]
    else:
        shape = [
            2,
            probe.in_channels,
            *(size * step for size, step in zip(probe.kernel_size, probe.dilation, strict=True)),
        ]
    inputs = torch.randn(shape, dtype=torch.float64, generator=generator)
    try:
        expected = 3 * probe(inputs)
        scale_layer(probe, 3)
        return torch.allclose(probe(inputs), expected)
    except (RuntimeError, TypeError):  # Its forward pass has another signature or input shape.
        return False


def _trace_head(model: nn.Module, expanded_modules: list[nn.Module]) -> fx.Graph:
    """Trace the model in evaluation mode. Only `expanded_modules` and the last layer's ancestors are not leaves."""
    expanded_names = [name for name, module in model.named_modules() if module in expanded_modules]
    model = copy.deepcopy(model).eval()
    affine_layers = [module for module in model.modules() if isinstance(module, _AFFINE_LAYERS)]
    if not affine_layers:
        raise _build_error("the model has no linear layer")

    class HeadTracer(fx.Tracer):
        def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
            # Data-dependent control flow in the body would stop the trace.
            is_expanded = module_qualified_name in expanded_names or affine_layers[-1] in m.modules()
            return isinstance(m, _AFFINE_LAYERS) or not is_expanded

    if hasattr(model, "forward_head"):  # timm's convention. The body does not affect the result.
        is_branched = any(isinstance(getattr(model, name, None), nn.ModuleList) for name in ("head", "heads"))
        vars(model)["forward_features"] = lambda x, *_, **__: [x] * _MAX_BRANCH_COUNT if is_branched else x
    parameters = list(inspect.signature(model.forward).parameters.values())[1:]
    defaults = {item.name: item.default for item in parameters if item.default is not item.empty}
    try:
        return HeadTracer().trace(model, concrete_args=defaults)
    except Exception as error:
        raise _build_error(f"the forward pass cannot be traced ({error})") from error
