"""Tests copies of models that use only torch's own ops, and runs them in ONNX Runtime."""

import onnxruntime
import pytest
import torch
from served_models import EveryKind, every_id
from torch.testing import assert_close

import torch_sparsegrad as tsg
from torch_sparsegrad import nn
from torch_sparsegrad.serving import to_torch

pytestmark = [pytest.mark.cpu_only, pytest.mark.filterwarnings("ignore::FutureWarning")]
EXTREMES = [-(2**63), 2**63 - 1, 0, -1, 2**31, 2**53 + 1]


def in_onnx_runtime(model, example, folder):
    sizes = [{0: torch.export.Dim.DYNAMIC}] * len(example)
    torch.onnx.export(
        to_torch(model), example, folder / "m.onnx", dynamic_shapes=sizes, verbose=False
    )
    session = onnxruntime.InferenceSession(folder / "m.onnx")
    names = [each.name for each in session.get_inputs()]
    return lambda *given: torch.tensor(
        session.run(None, {name: each.numpy() for name, each in zip(names, given, strict=True)})[0]
    )


def make_stack():
    keys = torch.tensor([*EXTREMES, *range(3, 300, 3)])
    tables = {
        "user": nn.HashEmbeddingBag.from_items(keys, torch.randn(len(keys), 8), padding_key=6),
        "ad": nn.EmbeddingBag(300, 8, padding_idx=1),
        "word": nn.EmbeddingBag.from_pretrained(torch.eye(300)[:, :3], mode="sqrt_n"),
    }
    return nn.EmbeddingStack(
        tables, {"user": "user", "ad": "ad", "word": "word", "seen": "ad"}
    ).eval()


def stack_input(size, longest=4):
    offsets = torch.cat([torch.zeros(1).long(), torch.randint(longest + 1, (4 * size,)).cumsum(0)])
    ids = torch.randint(300, (int(offsets[-1]),))
    count = min(len(EXTREMES), int(offsets[size]))
    ids[:count] = torch.tensor(EXTREMES)[:count]
    return ids, offsets, torch.rand(len(ids))


@pytest.mark.toolchain
@pytest.mark.parametrize("weighted", [False, True])
def test_a_stack_with_a_hash_table_and_ragged_means(weighted, tmp_path):
    stack, count = make_stack(), 2 + weighted
    session = in_onnx_runtime(stack, stack_input(5)[:count], tmp_path)
    for given in (*map(stack_input, (1, 1, 2, 7, 1000)), stack_input(3, 0), stack_input(2, 500)):
        assert_close(session(*given[:count]), stack(*given[:count]), atol=1e-5, rtol=0)
    ids, offsets, weights = torch.ones(4).long(), torch.arange(5), torch.ones(4)
    wrong = [(torch.tensor([0, bad, 0, 0]), offsets) for bad in (-1, 300)]
    wrong += [
        (ids, torch.tensor(bad)) for bad in ([0, 2, 1, 3, 4], [1, 1, 2, 3, 4], [0, 1, 2, 3, 3])
    ]
    for given in (*wrong, (ids, torch.tensor([0, 1, 2, 3, 4, 4]))):
        with pytest.raises(Exception, match="ONNXRuntimeError"):
            session(*(*given, weights)[:count])


@pytest.mark.toolchain
def test_every_kind_of_table_in_onnx(tmp_path):
    model, ids = nn.compact(EveryKind(), dtype="int4"), every_id()
    session = in_onnx_runtime(model, (ids[:5],), tmp_path)
    for size in (1, len(ids)):
        assert_close(session(ids[:size]), model(ids[:size]), atol=1e-5, rtol=0)


def test_each_form_of_input_uses_none_of_our_ops():
    stack, (ids, offsets, weights) = make_stack(), stack_input(5)
    bags = [tsg.RaggedTensor(ids, [offsets])[5 * i : 5 * i + 5] for i in range(4)]
    flat = {name: own.flat_values for name, own in zip(stack.features, bags, strict=True)}
    starts = {name: own.row_splits[:-1] for name, own in zip(stack.features, bags, strict=True)}
    bag = nn.EmbeddingBag(300, 3, mode="sqrt_n", padding_idx=2)
    cases = [
        (stack, (flat, starts, {"ad": torch.rand(len(flat["ad"]))})),
        (stack, (torch.randint(300, (6, 4)), None, torch.rand(6, 4))),
        (bag, (ids % 300, offsets[:-1], weights)),
        (bag, (bags[1],)),
        (nn.Embedding(300, 3, padding_idx=2), (torch.randint(4, (2, 3, 4)),)),
        (nn.HashEmbeddingBag(9, 3, init_std=1).eval(), (torch.tensor([EXTREMES]),)),
        (EveryKind().eval(), (every_id(),)),
    ]
    for model, given in cases:
        assert_close(to_torch(model)(*given), model(*given))
        assert "torch_sparsegrad." not in str(torch.export.export(to_torch(model), given).graph)


def test_an_encoder_is_refused_with_the_way_round():
    model = torch.nn.Sequential(tsg.features.Encoder({"a": tsg.features.Category()}, 8))
    with pytest.raises(TypeError, match=r"0 is an Encoder.*FarmHash.*part of the model that takes"):
        to_torch(model)
