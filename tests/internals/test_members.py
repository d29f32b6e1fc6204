import torch
from torch import nn

from gradclinic.internals.members import own_attributes, own_buffers, own_children, own_parameters


def ids(pairs):
    return [(name, id(member)) for name, member in pairs]


def test_members_are_those_that_torch_names():
    module = nn.BatchNorm1d(2)
    module.tied, module.same_mean = module.weight, nn.Buffer(module.running_mean)
    module.first = module.again = nn.Linear(2, 2, bias=False)
    module.register_module("absent", None)
    modules = [module, module.first]
    if hasattr(torch.jit, "script"):  # Its modules keep their members in C++.
        modules += torch.jit.script(nn.Sequential(nn.Linear(2, 2))).modules()
    for each in modules:
        assert ids(own_parameters(each)) == ids(each.named_parameters(recurse=False))
        assert ids(own_buffers(each)) == ids(each.named_buffers(recurse=False))
        assert ids(own_children(each)) == ids(each.named_children())


def test_lazy_tensors_and_private_attributes_are_left_out():
    module = nn.LazyBatchNorm1d()
    module.scale, module._hidden, module.layers = torch.ones(1), torch.ones(1), []
    assert list(own_parameters(module)) == []
    assert [name for name, _ in own_buffers(module)] == ["num_batches_tracked"]
    assert [name for name, _ in own_attributes(module, {torch.Tensor})] == ["scale"]
