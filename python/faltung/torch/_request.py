"""From the dispatcher's arguments and PyTorch's switches to a request."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from faltung._geometry import Geometry
from faltung._operations import Operation
from faltung._policy import Policy, Search
from faltung.torch._native import Switches
from faltung.torch._prepared import Request

GPU_SEARCH: Search = "background"


def make_request(
    operation: Operation,
    inputs: Sequence[Any],
    geometry: Sequence[Any],
    wanted: Sequence[bool],
    switches: Switches,
) -> Request:
    named = {name: t for name, t in zip(operation.inputs, inputs, strict=True) if t is not None}
    x, w = inputs[:2]
    policy = policy_for(x, switches)
    geometry = in_full(geometry, w.dim() - 2)
    request = Request(operation, named, geometry, wanted, policy, switches.threads)

    # With one channel on either side of a group, a layer is a filter of signals or a depthwise one.
    # cuDNN keeps those in full f32, whatever the switch says.
    tf32 = switches.cudnn and switches.precision == "tf32"
    if policy.math.tf32 is None and tf32 and _mixes_channels(request):
        policy = policy._replace(math=policy.math._replace(tf32=True))
    return request._replace(policy=policy)


def policy_for(x: Tensor, switches: Switches) -> Policy:
    policy = switches.policy or Policy()
    if not policy.search:
        policy = policy._replace(search=GPU_SEARCH if x.is_cuda else "measure")
    if switches.deterministic or (x.is_cuda and switches.cudnn_deterministic):
        policy = policy._replace(deterministic=True)
    if not (switches.cudnn if x.is_cuda else switches.mkldnn):
        policy = policy._replace(vendor=False)
    return policy


def in_full(geometry: Sequence[Any], rank: int) -> Geometry:
    """With an entry for each axis where one stood for all, and with the padding in pairs."""
    stride, padding, dilation, transposed, output_padding, groups, *modes = geometry
    padding = [each if isinstance(each, tuple) else (each, each) for each in padding]
    stride, padding, dilation, output_padding = (
        [*each] * rank if len(each) == 1 else each
        for each in (stride, padding, dilation, output_padding)
    )
    return Geometry(stride, padding, dilation, transposed, output_padding, groups, *modes)


def _mixes_channels(request: Request) -> bool:
    # Nothing has been checked yet, and a mistake is PyTorch's to report.
    return request.w.dim() > 2 and request.geometry.groups > 0 and request.fewest_channels > 1
