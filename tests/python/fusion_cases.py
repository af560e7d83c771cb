"""Small models for the tests of torch.compile, and the comparison that they all make."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import faltung


class Net(nn.Module):
    def __init__(self, forward, **layers):
        super().__init__()
        self.run = forward
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, x):
        return self.run(self, x)


def bottleneck(self, x):
    """As torchvision writes it, with the skip's norm after the branch's."""
    y = self.norms[0](self.convs[0](x)).relu_()
    y = self.norms[1](self.convs[1](y))
    y += self.norms[2](self.convs[2](x))
    y = F.relu(y, inplace=True)
    z = self.norms[3](self.convs[3](y))
    z += y
    return z.relu()


def resnet():
    convs = nn.ModuleList(nn.Conv2d(8, 8, 3, padding=1, bias=False) for _ in range(4))
    return Net(bottleneck, convs=convs, norms=nn.ModuleList(nn.BatchNorm2d(8) for _ in range(4)))


def steps(model, forward, inputs):
    """Every result, gradient and running statistic of a step on each input."""
    results = {}
    for step, x in enumerate(inputs):
        wanted = {"x": x.detach().requires_grad_(), **dict(model.named_parameters())}
        y = forward(wanted["x"])
        noise = torch.randn(y.shape, generator=torch.Generator().manual_seed(step)).to(y)
        gradients = torch.autograd.grad(y, list(wanted.values()), noise)
        results[f"y {step}"] = y.clone()
        results |= {f"d{name} {step}": g.clone() for name, g in zip(wanted, gradients, strict=True)}
    return results | dict(model.named_buffers())


def fused(model, device, sizes=((3, 8, 9, 10),), last=False, settings=None, **options):
    """Holds the compiled model against eager PyTorch in fp64. Returns the kinds of norms run."""
    for parameter in model.parameters():
        if parameter.dim() == 1:
            nn.init.uniform_(parameter, 1, 3)
    layout = torch.channels_last if last else torch.contiguous_format
    model = model.to(device, torch.float64).to(memory_format=layout)
    inputs = [torch.randn(s, device=device).double().to(memory_format=layout) for s in sizes]
    twin = copy.deepcopy(model).cpu()  # On a GPU, PyTorch's hardswish has a constant in f32.
    exact = steps(twin, twin, [x.cpu() for x in inputs])
    with faltung.torch.enabled(search="estimate", **settings or {}):
        ours = steps(model, torch.compile(model, fullgraph=True, **options), inputs)
        norms = faltung.torch.report().norms
    for name, result in ours.items():
        torch.testing.assert_close(result.cpu(), exact[name], rtol=1e-9, atol=1e-9, msg=name)
    assert ours["y 0"].stride() == model(inputs[0]).stride()
    rows = (row.problem.split(" n=")[0].split() for row in norms if row.code == "own")
    return {" ".join([words[2], *words[4:]]) for words in rows if words[0] == "backward"}


RESNET = {"batch_norm relu", "batch_norm", "batch_norm residual relu"}


def forward_problems():
    return [row.problem for row in faltung.torch.report() if row.problem.startswith("forward")]
