"""Released APIs and files keep working. Add to tests/released; never change what is there.

`python tests/test_compatibility.py` appends the new schemas and signatures, and writes the stored
files of a format that has none yet.
"""

import ast
import inspect
import io
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from helpers import all_ops, needs_torchscript
from processes import ROOT
from ranks import on_ranks
from torch.testing import assert_close

sys.path.append(str(ROOT / "tools"))
from api_reference import members, public_objects, signature
from samples.sharding import NOT_TRACED

import torch_sparsegrad as tsg
from torch_sparsegrad._base.formats import FORMAT_VERSION

RELEASED = ROOT / "tests" / "released"
each_format = pytest.mark.parametrize(
    "folder", sorted(RELEASED.glob("format_*")), ids=lambda path: path.name
)
pytestmark = pytest.mark.cpu_only


# Private ops that no exported model can hold. They may change or go.
NOT_FROZEN = {
    *("_ftrl_", "_adagrad_", "_embedding_bag_and_copies"),
    *("_update_", "_csr_update_rows_", "_look_up", "_look_up_many", "_route_ids"),
    *("_see_keys_", "_new_keys", "_count_keys_", "_insert_keys_", "_draw_rows_", "_check_bags"),
    *("_look_up_stack", "_embedding_stack_grad", "_embedding_stack_dense_grad", "_unstack"),
    *(
        "_key_owners",
        "_answer_queries",
        "_admit_keys_",
        "_pool_answers_",
        "_quantize_rows",
        *NOT_TRACED,
    ),
}


def schemas():
    frozen = sorted(set(all_ops()) - NOT_FROZEN)
    return {name: getattr(torch.ops.torch_sparsegrad, name).default._schema for name in frozen}


def signatures():
    found = {}
    for name, each in public_objects():
        found[name] = signature(each)
        for member_name, member in members(each) if inspect.isclass(each) else ():
            found[f"{name}.{member_name}"] = signature(member)
    return found


def pinned(file):
    return dict(line.split(" ", 1) for line in (RELEASED / file).read_text().splitlines())


def test_schemas_accept_every_released_call():
    old, new = pinned("schemas.txt"), schemas()
    assert old.keys() - NOT_FROZEN == new.keys(), "run this file to pin a new op"
    for name, schema in new.items():
        assert schema.is_backward_compatible_with(torch._C.parse_schema(old[name])), name


def accepts(new, old):
    """Returns whether every call of the old signature means the same under the new one."""
    if "-" in (new, old):  # "-" marks a property, which has no signature
        return new == old

    def parts(text):
        arguments = ast.parse(f"def f{text}: ...").body[0].args
        defaults = [None] * (len(arguments.args) - len(arguments.defaults)) + arguments.defaults
        pairs = zip(
            arguments.args + arguments.kwonlyargs, defaults + arguments.kw_defaults, strict=True
        )
        return (
            [a.arg for a in arguments.args],
            {a.arg: d and ast.unparse(d) for a, d in pairs},
            arguments.kwarg,
        )

    (order, defaults, rest), (old_order, old_defaults, old_rest) = parts(new), parts(old)
    kept = all(
        name in defaults and value in (None, defaults[name]) for name, value in old_defaults.items()
    )
    optional = all(
        value is not None for name, value in defaults.items() if name not in old_defaults
    )
    return order[: len(old_order)] == old_order and kept and optional and bool(rest or not old_rest)


# Maps a released default to the current one. CHANGELOG.md has an upgrade step for each.
NEW_DEFAULTS = {"multiply_linear_by_lr=False": "multiply_linear_by_lr=None"}


def test_signatures_accept_every_released_call():
    old, new = pinned("signatures.txt"), signatures()
    assert old.keys() == new.keys(), "run this file to pin a new name"
    for released, now in NEW_DEFAULTS.items():
        old = {name: text.replace(released, now) for name, text in old.items()}
    assert [name for name, text in old.items() if not accepts(new[name] or "-", text)] == []
    assert accepts("(a, b=1, c=2)", "(a, b=1)")
    assert not any(
        accepts(changed, "(a, b=1)")
        for changed in ("(a)", "(a, b=2)", "(b, a)", "(a, *, b=1)", "(a, b=1, *, c)")
    )


class Stored(torch.nn.Module):
    def __init__(self, sharded=False):
        super().__init__()
        kinds = tsg.distributed.ShardedEmbeddingBag, tsg.distributed.ShardedEmbeddingBagCollection
        table, collection = (
            kinds if sharded else (tsg.nn.EmbeddingBag, tsg.nn.EmbeddingBagCollection)
        )
        self.wide = table(7, 1, mode="sum", fused=True)
        self.deep = collection({"t": table(7, 2, dtype=torch.bfloat16)})
        self.head = torch.nn.Linear(2, 1)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.wide(ids) + self.head(self.deep({"t": ids})["t"].float())

    def optimizers(self):
        deep = [*self.deep.parameters(), *self.head.parameters()]
        return [
            tsg.optim.FTRL(self.wide.parameters(), 0.1, l1=0.1, warm_start=True),
            tsg.optim.Adagrad(deep, 0.1),
        ]


def ids():
    return torch.tensor([[1, 1, 6], [0, 3, 1]])


def step(model, optimizers):
    """Trains a step, and returns a prediction that depends on the weights, state and settings."""
    model(ids()).sum().backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    return model(ids()).detach()


@each_format
@pytest.mark.parametrize("source", ["state_dicts.pt", "checkpoint"])
def test_stored_training_resumes(folder, source):
    model, expected = Stored(), torch.load(folder / "predictions.pt")
    optimizers = model.optimizers()
    if source == "checkpoint":
        assert tsg.distributed.load(folder / source, model, optimizers) == {"step": 1}
    else:
        for each, state in zip([model, *optimizers], torch.load(folder / source), strict=True):
            each.load_state_dict(state)
    assert_close([model(ids()), step(model, optimizers)], expected)


def resume_after_shard(rank, world, folder):
    results = []
    for model in (tsg.distributed.shard(Stored()), Stored(sharded=True)):
        optimizers = model.optimizers()
        assert tsg.distributed.load(folder / "checkpoint", model, optimizers)
        results.append([model(ids()), step(tsg.distributed.data_parallel(model), optimizers)])
    assert_close(results[0][0], torch.load(folder / "predictions.pt")[0])
    # The two models are compared with each other, as 16-bit rounding differs by world size.
    assert_close(*results, rtol=0, atol=0)


@each_format
@pytest.mark.parametrize("world", [2, 3])
def test_the_sharded_classes_checkpoint_loads_into_a_model_from_shard(folder, world):
    on_ranks(world, resume_after_shard, folder)


@each_format
@pytest.mark.parametrize("file", ["scripted.pt", "compact.pt"])
@needs_torchscript
def test_stored_scripted_models_run(folder, file):
    assert_close(torch.jit.load(folder / file)(ids()), torch.load(folder / "predictions.pt")[0])


@each_format
def test_stored_exported_models_run(folder):
    program = torch.export.load(folder / "exported.pt2").module()
    assert_close(program(ids()), torch.load(folder / "predictions.pt")[0])


@each_format
@pytest.mark.parametrize("kind", ["plain", "sharded"])
def test_pickled_training_resumes(folder, kind):
    model, optimizers = torch.load(folder / "pickles.pt", weights_only=False)[kind]
    assert_close([model(ids()), step(model, optimizers)], torch.load(folder / "predictions.pt"))
    model.load_state_dict(model.state_dict())  # runs the pickled hooks


@each_format
def test_other_pickles_open(folder):
    stored = torch.load(folder / "pickles.pt", weights_only=False)
    want, compacted = torch.load(folder / "predictions.pt")[0], stored["compact"]
    assert_close([compacted(ids()), tsg.nn.compact(stored["plain"][0])(ids())], [want, want])
    compacted.load_state_dict(compacted.state_dict())
    assert stored["ragged"].to_list() == [[[1.0], []], [], [[2.0, 3.0]]]
    assert stored["slices"].to_dense().tolist() == [0, 0, 3]
    assert all(function is getattr(tsg, name) for name, function in stored["functions"].items())


def load_shard(rank, world, folder):
    model = Stored(sharded=True)
    model.load_state_dict(torch.load(folder / f"shard_{rank}.pt"))
    twin = tsg.distributed.shard(Stored())
    twin.load_state_dict(torch.load(folder / f"shard_{rank}.pt"))
    assert torch.equal(twin(ids()), model(ids()))
    return model(ids()).detach()


@each_format
def test_stored_shards_load(folder):
    assert_close(on_ranks(2, load_shard, folder)[0], torch.load(folder / "predictions.pt")[0])


def save_shards(rank, world, folder):
    model = Stored(sharded=True)
    optimizers = model.optimizers()
    step(tsg.distributed.data_parallel(model), optimizers)
    tsg.distributed.save(folder / "checkpoint", model, optimizers, extra={"step": 1})
    with tsg.distributed.local_shards():
        torch.save(model.state_dict(), folder / f"shard_{rank}.pt")


def store_format(folder):
    folder.mkdir()
    on_ranks(2, save_shards, folder)
    model = Stored()
    optimizers = model.optimizers()
    tsg.distributed.load(folder / "checkpoint", model, optimizers)
    torch.save([each.state_dict() for each in (model, *optimizers)], folder / "state_dicts.pt")
    for name, each in (("scripted.pt", model), ("compact.pt", tsg.nn.compact(model))):
        data = without_sources(torch.jit.script(each))
        (folder / name).write_bytes(data)
    store_objects(folder)
    torch.save([model(ids()).detach(), step(model, optimizers)], folder / "predictions.pt")


def store_objects(folder):
    objects = {}
    for kind in ("plain", "sharded"):
        model = Stored(sharded=kind == "sharded")
        objects[kind] = model, model.optimizers()
        tsg.distributed.load(folder / "checkpoint", *objects[kind])
    objects["compact"] = tsg.nn.compact(objects["plain"][0])
    objects["ragged"] = tsg.RaggedTensor.from_list([[[1.0], []], [], [[2.0, 3.0]]])
    objects["slices"] = tsg.IndexedSlices(torch.tensor([2, 2]), torch.tensor([1.0, 2.0]), [3])
    # A model may hold a public function as an attribute, so these must unpickle too.
    objects["functions"] = {
        n: f for n, f in inspect.getmembers(tsg, inspect.isfunction) if n != "library_path"
    }
    torch.save(objects, folder / "pickles.pt")
    program = torch.export.export(objects["plain"][0], (ids(),))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # a stack trace holds the paths of the source files
    torch.export.save(program, folder / "exported.pt2")


def without_sources(scripted):
    """Returns the TorchScript archive without its debug records, which hold source paths."""
    whole, slim = io.BytesIO(), io.BytesIO()
    torch.jit.save(scripted, whole)
    with zipfile.ZipFile(whole) as source, zipfile.ZipFile(slim, "w") as target:
        for name in source.namelist():
            if not name.endswith(".debug_pkl"):
                target.writestr(name, source.read(name))
    return slim.getvalue()


if __name__ == "__main__":
    for file, current in (("schemas.txt", schemas()), ("signatures.txt", signatures())):
        (RELEASED / file).touch()
        new = [
            f"{name} {str(text) or '-'}\n"
            for name, text in current.items()
            if name not in pinned(file)
        ]
        with (RELEASED / file).open("a") as out:
            out.writelines(new)
    if not (RELEASED / f"format_{FORMAT_VERSION}").exists():
        import test_compatibility  # so that pickles name this module, and not __main__

        # The path is relative because the checkpoint's metadata records it.
        test_compatibility.store_format(Path("tests", "released", f"format_{FORMAT_VERSION}"))
