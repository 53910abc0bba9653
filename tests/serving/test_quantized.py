"""Tables of 4, 8 or 16 bits a value."""

import copy
import io
import pickle

import pytest
import torch
from helpers import needs_torchscript
from processes import lacking, python
from reference_quantized import FORMATS, as_read
from served_models import EveryKind, change, every_id, hash_tables_of, tables_of
from torch.testing import assert_close

import torch_sparsegrad as tsg
from torch_sparsegrad import nn

each_format = pytest.mark.parametrize("dtype", FORMATS)


def as_served(model, dtype):
    """Returns a copy of the model whose rows hold the values that its quantised form must read."""
    model = copy.deepcopy(model).eval()
    for table in (*tables_of(model), *hash_tables_of(model)):
        size = {"int8": 4 + table.embedding_dim, "int4": 4 + (table.embedding_dim + 1) // 2}
        if size.get(dtype, 0) < 4 * table.embedding_dim:
            table.weight.data.copy_(as_read(table.weight, dtype))
    return model


def stored_bytes(model):
    return sum(each.nbytes for each in model.state_dict().values())


@each_format
@pytest.mark.parametrize("mode", ["sum", "mean", "sqrt_n"])
def test_it_pools_as_its_decoded_rows_do_at_any_width(dtype, mode):
    ids, weights = torch.randint(50, (2500,)), torch.rand(2500)
    # One bag is long enough to be summed in chunks.
    offsets = torch.tensor([0, 0, 1, 2, 7, 40, 2300])
    for width in (*range(2, 20), 31, 32, 33, 63, 64, 65, 127, 128, 129, 131, 257):
        table = nn.EmbeddingBag(50, width, mode=mode, padding_idx=[None, 4][width % 3 == 0])
        small, want = nn.compact(table, dtype=dtype), as_served(table, dtype)
        for given in (None, weights):
            assert torch.equal(small(ids, offsets, given), want(ids, offsets, given)), width


@pytest.mark.cpu_only
@pytest.mark.toolchain
def test_a_processor_without_avx2_gives_the_same_bits():
    program = """if True:
        import torch, torch_sparsegrad as tsg
        torch.manual_seed(0)
        for dtype in ("int8", "int4", "float16"):
            for width in (3, 7, 8, 13, 40, 131):
                small = tsg.nn.compact(tsg.nn.EmbeddingBag(50, width), dtype=dtype)
                print(small(torch.randint(50, (4, 5))).tolist())"""
    assert (
        python("-c", program, env={"TORCH_SPARSEGRAD_ISA": "baseline"}).stdout
        == python("-c", program).stdout
    )


@pytest.mark.cpu_only
@pytest.mark.parametrize("bits", [8, 4])
def test_rows_are_fbgemms_and_read_as_its_own_do(bits):
    try:
        from fbgemm_gpu import split_table_batched_embeddings_ops_inference as fbgemm
    except ImportError:
        lacking("FBGEMM", "the comparison of quantised rows")
    # At 4 bits, FBGEMM takes only widths that are multiples of 4.
    for width in (4, 8, 12, 16, 24, 100, 132):
        rows = torch.randn(200, width) * torch.logspace(-8, 4, 200)[:, None]
        rows[5], rows[6] = 0.1, -3
        small = nn.compact(nn.EmbeddingBag.from_pretrained(rows, mode="sum"), dtype=f"int{bits}")
        theirs = torch.ops.fbgemm.FloatToFusedNBitRowwiseQuantizedSBHalf(rows, bits)
        # FBGEMM's op puts the scale and bias last in a row, where ours come first.
        assert torch.equal(small.rows, theirs.roll(4, 1))
        read = torch.ops.fbgemm.FusedNBitRowwiseQuantizedSBHalfToFloat(theirs, bits)
        assert torch.equal(small(torch.arange(200)[:, None]), read)
        if width % 8 == 0:
            table = "", 200, width, fbgemm.SparseType[f"INT{bits}"], fbgemm.EmbeddingLocation.HOST
            peer = fbgemm.IntNBitTableBatchedEmbeddingBagsCodegen(
                [table], device="cpu", output_dtype=fbgemm.SparseType.FP32
            )
            peer.initialize_weights()
            peer.assign_embedding_weights([(small.rows[:, 4:], small.rows[:, :4])])
            ids, offsets = torch.arange(200).int(), torch.arange(201).int()
            assert torch.equal(peer(ids, offsets), small(ids, offsets[:-1]))


@each_format
def test_every_kind_of_table_in_every_form(dtype, tmp_path, device):
    model, ids = EveryKind(), every_id()
    small, want = nn.compact(model, dtype=dtype), as_served(model, dtype)(ids)
    (reloaded := nn.compact(EveryKind(), dtype=dtype)).many.tables["b"].load_state_dict(
        small.many.tables["b"].state_dict()
    )
    reloaded.load_state_dict(small.state_dict())
    tsg.distributed.save(tmp_path, model)
    loaded = tsg.distributed.load_for_serving(
        tmp_path, copy.deepcopy(model).to("meta"), dtype=dtype
    )
    program = torch.export.export(small, (ids[:4],), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    torch.export.save(program, file := io.BytesIO())
    forms = [small, reloaded, loaded.to(device), pickle.loads(pickle.dumps(small))]
    forms += [torch.export.load(file).module(), tsg.serving.to_torch(small)]
    forms.append(torch.compile(small, fullgraph=True, backend="aot_eager"))
    for form in forms:
        assert_close(form(ids), want)


@needs_torchscript
@each_format
def test_it_scripts_and_traces(dtype):
    small, ids = nn.compact(EveryKind(), dtype=dtype), every_id()
    for form in (torch.jit.script(small), torch.jit.trace(small, ids[:4])):
        torch.jit.save(form, file := io.BytesIO())
        assert torch.equal(torch.jit.load(io.BytesIO(file.getvalue()))(ids), small(ids))


@pytest.mark.parametrize("own", [torch.float64, torch.float16, torch.bfloat16])
def test_results_keep_the_models_type(own):
    model, ids = EveryKind(), every_id()[:50]
    for small in (nn.compact(model, dtype="int8").to(own), nn.compact(model.to(own), dtype="int8")):
        assert_close(small(ids), model.eval()(ids), atol=0.1, rtol=0.05)


def test_sizes():
    def bytes_of(rows, dtype):
        return stored_bytes(nn.compact(nn.EmbeddingBag.from_pretrained(rows), dtype=dtype))

    for rows in (torch.randn(10_000, 16), torch.randn(10_000, 16) * (torch.rand(10_000, 1) < 0.5)):
        assert bytes_of(rows, "int8") <= bytes_of(rows, None) / 3
        assert bytes_of(rows, "int4") <= bytes_of(rows, None) / 5
        assert bytes_of(rows, torch.bfloat16) <= bytes_of(rows, None) * 0.51
    assert bytes_of(rows, "int8") < 0.55 * 10_000 * 20  # the rows of zeros are dropped
    narrow = nn.EmbeddingBag(100, 1)
    assert torch.equal(nn.compact(narrow, dtype="int8").rows, narrow.weight)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [("int8", 7e4), ("int4", -7e4), ("int8", torch.nan), ("float16", 65520), ("bfloat16", 3.4e38)],
)
def test_a_value_that_does_not_fit_is_refused_at_first_and_in_a_change(dtype, value):
    model = EveryKind().eval()
    small, tracker, ids = nn.compact(model, dtype=dtype), nn.ChangeTracker(model), every_id()
    before = small(ids)
    change(model)
    model.rows.weight.data[17, 2] = value
    words = "rows: the row of id 17 has the value .*float16 cannot hold"
    with pytest.raises(ValueError, match=words):
        nn.compact(model, dtype=dtype)
    with pytest.raises(ValueError, match=words):
        nn.apply_changes(small, tracker.take())
    assert torch.equal(small(ids), before)


def test_wrong_arguments(tmp_path):
    table = nn.EmbeddingBag(10, 8)
    for dtype in ("int2", torch.float32, 8, []):
        with pytest.raises(ValueError, match=r"dtype is .*, but must be None, 'int8'"):
            nn.compact(table, dtype=dtype)
    with pytest.raises(TypeError, match="compacted already"):
        nn.compact(nn.compact(table), dtype="int8")
    with pytest.raises(ValueError, match="drop compact=False"):
        tsg.distributed.load_for_serving(tmp_path, table, compact=False, dtype="int8")


@pytest.mark.parametrize("name", ["bag", "full", "hashed"])
def test_a_saved_table_that_is_damaged_or_of_another_kind_is_refused(name):
    model, ids = EveryKind(), every_id() << 40 * (name == "hashed")
    small = nn.compact(table := getattr(model, name), dtype="float16")
    before, good = small(ids), nn.compact(getattr(EveryKind(), name), dtype="float16").state_dict()
    wrong = [nn.compact(table, dtype=other).state_dict() for other in ("bfloat16", "int8", None)]
    wrong.append(nn.compact(model.rows, dtype="float16").state_dict())
    for key, tensor in good.items():
        wrong.append({other: good[other] for other in good if other != key})
        if tensor.numel():
            (altered := tensor.clone()).view(torch.uint8).view(-1)[-1] ^= 1
            wrong += [good | {key: altered}, good | {key: tensor[:-1]}]
    for state in wrong:
        with pytest.raises(RuntimeError, match="cut short, altered, or not from"):
            small.load_state_dict(state, strict=False)
        assert torch.equal(small(ids), before)
    data = bytearray(pickle.dumps(small))
    data[data.index(bytes(small.rows[7].tolist()))] ^= 1
    with pytest.raises(RuntimeError, match="in this pickle is cut short, altered"):
        pickle.loads(data)
