"""What a user has added to a module survives its replacement, or the call is refused."""

import copy
import io
import pickle

import pytest
import torch
from helpers import count_calls, five_rows, flat, needs_torchscript
from torch.nn.utils import parametrize, prune

import torch_sparsegrad as tsg
from torch_sparsegrad.distributed import (
    ShardedEmbeddingBag,
    ShardedEmbeddingBagCollection,
    load_for_serving,
    save,
)
from torch_sparsegrad.nn import EmbeddingBag, EmbeddingBagCollection, compact


def rows():
    return torch.arange(1.0, 6.0)[:, None]


class Hashing(EmbeddingBag):
    def forward(self, ids):
        return 2 * super().forward(ids % 5)


class ShardedHashing(ShardedEmbeddingBag):
    def forward(self, ids):
        return 2 * super().forward(ids % 5)


Inputs = tuple[torch.Tensor | tsg.features.Ids, torch.Tensor | None, torch.Tensor | None]


def hash_ids(table, inputs: Inputs) -> Inputs:
    ids = inputs[0]
    assert isinstance(ids, torch.Tensor)
    return ids % 5, None, None


def scale(table, inputs: Inputs, out):
    return out * table.factor


def with_hooks(table):
    """Adds hooks that make a plain table give the same output as the `Hashing` subclass."""
    table.register_buffer("factor", torch.tensor(2.0))
    table.register_forward_pre_hook(hash_ids)
    table.register_forward_hook(scale)
    return table


def with_patched_forward(table):
    plain = table.forward
    table.forward = lambda ids: 2 * plain(ids % 5)
    return table


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("change", [None, with_hooks, with_patched_forward])
def test_a_collection_calls_a_table_that_does_more(sharded, change):
    plain, subclass = (ShardedEmbeddingBag, ShardedHashing) if sharded else (EmbeddingBag, Hashing)
    table = (plain if change else subclass).from_pretrained(rows(), freeze=False)
    kind = ShardedEmbeddingBagCollection if sharded else EmbeddingBagCollection
    collection = kind({"a": plain.from_pretrained(rows()), "b": table})
    if change:
        change(table)  # the table is changed after it has joined the collection
    pooled = collection({"b": torch.tensor([[7]]), "a": torch.tensor([[2]])})
    assert [(name, out.item()) for name, out in pooled.items()] == [("b", 6), ("a", 3)]
    pooled["b"].backward()
    assert flat(table.weight.grad) == [0, 0, 2, 0, 0]


def test_a_collection_runs_a_tables_backward_hook():
    table, seen = five_rows(), []
    table.register_full_backward_pre_hook(lambda module, grads: seen.append(grads[0].item()))
    EmbeddingBagCollection({"t": table})({"t": torch.tensor([[1]])})["t"].backward()
    assert seen == [1]


def through_a_checkpoint(compacts):
    def serve(model, folder):
        save(folder, model)
        return load_for_serving(folder, model, compact=compacts)

    serve.keeps_classes = not compacts
    return serve


each_replacement = pytest.mark.parametrize(
    ("serve", "sharded"),
    [
        (lambda model, _: compact(model), False),
        (through_a_checkpoint(True), False),
        (through_a_checkpoint(True), True),
        (through_a_checkpoint(False), True),
    ],
)


@each_replacement
@pytest.mark.cpu_only
def test_hooks_and_attributes_survive_a_replacement(serve, sharded, tmp_path):
    table = with_hooks((ShardedEmbeddingBag if sharded else EmbeddingBag).from_pretrained(rows()))
    table.unit, table.bias = "clicks", torch.nn.Parameter(torch.ones(1))
    model = (ShardedEmbeddingBagCollection if sharded else EmbeddingBagCollection)({"t": table})
    model.register_forward_hook(lambda self, _, out: out["t"] + self.tables["t"].bias)
    served = serve(model, tmp_path)
    table.factor.zero_()  # must not affect the served copy, which has its own buffer
    assert served({"t": torch.tensor([[7]])}).item() == 7 and served.tables["t"].unit == "clicks"


@each_replacement
@pytest.mark.parametrize("patched", [False, True])
@pytest.mark.cpu_only
def test_a_forward_that_would_be_lost_is_refused(serve, sharded, patched, tmp_path):
    plain, subclass = (ShardedEmbeddingBag, ShardedHashing) if sharded else (EmbeddingBag, Hashing)
    table = with_patched_forward(plain(5, 1)) if patched else subclass(5, 1)
    model, ids = torch.nn.Sequential(table), torch.tensor([[7]])
    if getattr(serve, "keeps_classes", False):
        assert torch.equal(serve(model, tmp_path)(ids), model(ids))
        return
    with pytest.raises(TypeError, match=r"0 is a \w+ with a forward of its own.* move that code"):
        serve(model, tmp_path)


class Summed(EmbeddingBagCollection):
    def forward(self, inputs):
        return sum(super().forward(inputs).values())


def test_a_collections_subclass_survives_compaction():
    model = compact(Summed({"a": five_rows(), "b": five_rows()}))
    assert model({"a": torch.tensor([[0]]), "b": torch.tensor([[4]])}).item() == 6


@needs_torchscript
def test_a_scripted_collection_runs_its_tables_hooks():
    model = EmbeddingBagCollection({"t": with_hooks(five_rows())})
    for each in (model, compact(model)):
        assert torch.jit.script(each)({"t": torch.tensor([[7]])})["t"].item() == 6


def test_computed_weights():
    table, ids = five_rows(), torch.tensor([[1, 2]])
    parametrize.register_parametrization(table, "weight", torch.nn.Tanh())
    assert torch.equal(compact(table)(ids), table(ids))
    with pytest.raises(TypeError, match=r"computed by a hook.*prune.remove"):
        compact(prune.identity(five_rows(), "weight"))


def test_reading_a_compacted_weight_says_what_to_use():
    with pytest.raises(AttributeError, match=r"no 'weight'.* tsg.nn.Embedding"):
        tsg.gather(compact(five_rows()).weight, torch.tensor([1]))


@pytest.mark.parametrize("action", [lambda table, _: compact(table), lambda t, path: save(path, t)])
def test_a_replaced_weight_loses_no_rows(action, tmp_path):
    table = five_rows()
    table.weight = torch.nn.Parameter(torch.ones(7, 1))
    with pytest.raises(ValueError, match=r"weight has shape \[7, 1\], but its num_embeddings"):
        action(table, tmp_path)


NAMES = ["type", "items", "user.age", "user__age_", "training", "", "plain"]


@pytest.mark.parametrize(
    "way", ["eager", "export", "compile", pytest.param("script", marks=needs_torchscript)]
)
@pytest.mark.parametrize("compacts", [False, True])
def test_any_string_names_a_table(way, compacts):
    tables = {name: EmbeddingBag.from_pretrained(rows() * i) for i, name in enumerate(NAMES)}
    model = EmbeddingBagCollection(tables)
    assert dict(model.tables.items()) == tables and model.tables["user.age"] is tables["user.age"]
    assert {"tables.plain.weight", "tables.user__age_.weight"} < model.state_dict().keys()
    model = pickle.loads(pickle.dumps(compact(model) if compacts else copy.deepcopy(model)))
    inputs, file = {name: torch.tensor([[0]]) for name in NAMES}, io.BytesIO()
    if way == "export":
        model = torch.export.export(model, (inputs,)).module()
    elif way == "compile":
        torch.compiler.reset()
        model = torch.compile(model, fullgraph=True, backend="eager")
    elif way == "script":
        torch.jit.save(torch.jit.script(model), file)
        model = torch.jit.load(io.BytesIO(file.getvalue()))
    assert [out.item() for out in model(inputs).values()] == list(range(len(NAMES)))


def test_a_collection_follows_edits_of_its_tables_and_features():
    tables = {name: EmbeddingBag.from_pretrained(rows() * i) for i, name in enumerate("abc")}
    model, inputs = EmbeddingBagCollection(tables), {"b": torch.tensor([[0]])}
    del model.tables["a"], model.features["a"]
    assert model(inputs)["b"].item() == 1
    model.features["b"] = "c"
    assert model(inputs)["b"].item() == 2


@pytest.mark.parametrize("kind", [EmbeddingBag, tsg.nn.Embedding, ShardedEmbeddingBag])
@pytest.mark.parametrize(("name", "value"), [("max_norm", 1.0), ("scale_grad_by_freq", True)])
def test_an_option_of_torchs_that_would_be_ignored_is_refused(kind, name, value):
    with pytest.raises(ValueError, match=f"{name} is {value}, but {kind.__name__} has no such"):
        setattr(kind(5, 1), name, value)


def test_torchs_max_mode_is_refused_as_an_attribute():
    with pytest.raises(ValueError, match="mode is 'max'"):
        five_rows().mode = "max"


@pytest.mark.cpu_only
@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_torchs_quantization_leaves_our_tables():
    from torch.ao.quantization import float_qparams_weight_only_qconfig, quantize_dynamic

    settings = {torch.nn.EmbeddingBag: float_qparams_weight_only_qconfig}
    (table,) = quantize_dynamic(torch.nn.Sequential(five_rows()), settings)
    assert type(table) is EmbeddingBag and table(torch.tensor([[0, 1]])).item() == 1.5


def compacted_lookup(count):
    model = compact(EmbeddingBagCollection({f"t{i}": five_rows() for i in range(count)}))
    return lambda: model(dict.fromkeys(model.features, torch.tensor([[1]])))


def sharded_backward(count):
    tables = [ShardedEmbeddingBag(2, 1) for _ in range(count)]
    return sum(table(torch.tensor([[1]])) for table in tables).backward


def first_ftrl_step(count):
    tables = [five_rows() for _ in range(count)]
    parameters = [torch.zeros(1, requires_grad=True) for _ in tables]
    sum(parameters).backward()
    optimizer = tsg.optim.FTRL(parameters)
    return lambda: (optimizer.step(), tables)


@pytest.mark.parametrize("prepare", [compacted_lookup, sharded_backward, first_ftrl_step])
def test_work_is_linear_in_the_tables(prepare):
    assert count_calls(prepare(400)) < 11 * count_calls(prepare(40))
