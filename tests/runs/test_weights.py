import json
import warnings

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import samplewise as sw
from samplewise.runs import encoding
from samplewise.runs.folder import RunFolder
from samplewise.runs.weights import differences, restore_weights, snapshot_weights
from samplewise.tensors import model_state
from tests.support import assert_same_bits


@pytest.fixture(params=["file", "state"])
def carry(request, tmp_path):
    """Takes the weights of one model to another, through the weights file or inside a checkpoint's state."""

    def through_the_file(source, target):
        RunFolder(tmp_path).write_model(snapshot_weights(source))
        assert sw.load_weights(target, tmp_path) == []

    def through_the_state(source, target):
        tensors = {}
        text = json.dumps(encoding.encode(snapshot_weights(source), tensors))
        save_file(tensors, tmp_path / "tensors")
        weights = encoding.decode(json.loads(text), load_file(tmp_path / "tensors"))
        assert differences(model_state(target), weights) == {}
        restore_weights(target, weights)

    return through_the_file if request.param == "file" else through_the_state


def holding(tensor):
    module = nn.Module()
    module.register_buffer("held", tensor)
    return module


class Remembering(nn.Linear):
    def __init__(self, memory):
        super().__init__(2, 2)
        self.memory = memory

    def get_extra_state(self):
        return self.memory

    def set_extra_state(self, state):
        self.memory = state


@pytest.mark.parametrize("memory", [{"temperature": 0.5, "seen": [torch.arange(3)]}, torch.ones(5), None])
def test_extra_state_of_any_shape_is_restored(carry, memory):
    target = Remembering(torch.zeros(1))
    carry(Remembering(memory), target)
    assert repr(target.memory) == repr(memory)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize(
    "dtype", ["bool", "bfloat16", "uint16", "complex32", "complex64", "complex128", "float8_e5m2fnuz", "float8_e8m0fnu"]
)
def test_every_dtype_keeps_its_bits(carry, dtype):
    bits = torch.randint(2, (2, 16), dtype=torch.uint8)
    target = holding(torch.zeros_like(bits).view(getattr(torch, dtype)))
    carry(holding(bits.view(getattr(torch, dtype))), target)
    assert_same_bits(target.held.view(torch.uint8), bits)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
def test_a_sparse_buffer_is_restored(carry, layout):
    graph = torch.rand(3).diag()
    target = holding(torch.eye(3).to_sparse(layout=layout))
    carry(holding(graph.to_sparse(layout=layout)), target)
    assert_same_bits(target.held.to_dense(), graph)


def with_torchao():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    model = nn.Sequential(nn.Linear(32, 4))
    quantize_(model, Int8WeightOnlyConfig())
    return model


def with_torch(config="default_dynamic_qconfig"):
    with warnings.catch_warnings(action="ignore"):
        chosen = {nn.Linear: getattr(torch.ao.quantization, config)}
        return torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(32, 4)), chosen)


@pytest.mark.parametrize("quantized", [with_torchao, with_torch, lambda: with_torch("per_channel_dynamic_qconfig")])
def test_a_quantized_model_predicts_as_it_did(carry, quantized):
    source, target, inputs = quantized(), quantized(), torch.randn(3, 32)
    assert not torch.equal(target(inputs), source(inputs))
    carry(source, target)
    assert_same_bits(target(inputs), source(inputs))


def test_quantized_weights_are_not_taken_for_ordinary_ones(tmp_path):
    RunFolder(tmp_path).write_model(snapshot_weights(with_torchao()))
    with pytest.raises(
        sw.UserError, match=r"0.weight: shape \[4, 32\] as \w+Tensor.* in the run, shape \[4, 32\] here"
    ):
        sw.load_weights(nn.Sequential(nn.Linear(32, 4)), tmp_path)


def test_a_subclass_that_hides_its_tensors_is_named():
    class Opaque(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
            return torch.Tensor._make_wrapper_subclass(cls, (2,))

    with pytest.raises(sw.UserError, match=r"held is a Opaque.*__tensor_flatten__"):
        snapshot_weights(holding(torch.Tensor._make_wrapper_subclass(Opaque, (2,))))


def network(compiled=False):
    wrap = (lambda module: torch.compile(module, backend="eager")) if compiled else (lambda module: module)
    return wrap(nn.Sequential(wrap(nn.Linear(2, 2)), nn.BatchNorm1d(2)))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_compiled_model_has_the_names_of_the_plain_one(carry, compiled):
    source, target = network(compiled=True), network(compiled)
    assert list(snapshot_weights(source)) == list(network().state_dict())
    carry(source, target)
    assert_same_bits(list(target.parameters()), list(source.parameters()))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_file_with_the_names_of_a_compiled_model_loads(tmp_path, compiled):
    source, target = network(compiled=True), network(compiled)
    save_file(source.state_dict(), tmp_path / "model.safetensors")
    sw.load_weights(target, tmp_path)
    assert_same_bits(list(target.parameters()), list(source.parameters()))


def test_a_file_without_extra_state_leaves_the_models_own(tmp_path):
    source, target = nn.Linear(2, 2), Remembering("mine")
    save_file(source.state_dict(), tmp_path / "model.safetensors")
    sw.load_weights(target, tmp_path)
    assert target.memory == "mine"
    assert_same_bits(target.weight, source.weight)


def test_modules_are_told_the_version_of_their_state(carry):
    target = torch.ao.quantization.MinMaxObserver()
    carry(torch.ao.quantization.MinMaxObserver(eps=0.25), target)
    assert target.eps == 0.25
