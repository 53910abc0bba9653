import pytest
import torch
from helpers import assert_golden, each_golden, flat, same_bits
from ranks import on_ranks
from torch.autograd import gradcheck

import torch_sparsegrad as tsg
from torch_sparsegrad import sparsecore

SLOTS = ("table", "accumulator", "linear")
tensor = torch.tensor


def stack_of(case):
    return sparsecore.TableStack(
        case["table_rows"].tolist(),
        case["feature_table"].tolist(),
        combiners=[name.replace("sqrtn", "sqrt_n") for name in case["table_combiner"].tolist()],
        num_replicas=int(case["num_replicas"]),
        num_sparsecores_per_device=int(case["cores_per_chip"]),
    )


def features_of(case, step, replica, field):
    return [
        tensor(case[f"s{step}_f{f}_{field}"])[replica * b : (replica + 1) * b]
        for f, b in enumerate(case["feature_batch"].tolist())
    ]


@each_golden("csr")
def test_layout_vectors(name, case):
    stack, replicas = stack_of(case), int(case["num_replicas"])
    assert stack.rows_per_core == case["rows_per_core"]
    padded = tensor(case["table"][0]).split(case["table_padded_rows"].tolist())
    tables = [table[:rows] for table, rows in zip(padded, case["table_rows"], strict=True)]
    is_real = stack.shard([torch.ones_like(table) for table in tables])
    assert torch.equal(stack.shard(tables), tensor(case["sharded_table"][0]) * is_real)
    assert same_bits(stack.unshard(tensor(case["sharded_table"][0])), tables)
    for step in range(len(case["lr"])):
        for replica in range(replicas):
            ids, offsets, weights = [], [], []
            for f, b in enumerate(case["feature_batch"].tolist()):
                bounds = tensor(case[f"s{step}_f{f}_offsets"])[replica * b : (replica + 1) * b + 1]
                offsets.append(bounds - bounds[0])
                ids.append(tensor(case[f"s{step}_f{f}_ids"])[bounds[0] : bounds[-1]])
                weights.append(tensor(case[f"s{step}_f{f}_weights"])[bounds[0] : bounds[-1]])
            csr = stack.convert_to_csr(
                ids, offsets, weights, bucket_cuts=case[f"s{step}_bucket_cuts"].tolist()
            )
            assert csr.num_minibatches == case[f"s{step}_num_minibatches"]
            assert_golden(csr.row_pointers, case[f"s{step}_row_pointers"][replica])
            for field in csr._fields[1:4]:
                want = case[f"s{step}_{field}"][replica][: case[f"s{step}_ids_size"][replica]]
                assert_golden(getattr(csr, field), want)
            outputs = features_of(case, step, replica, "output")
            stacked = stack.stack_activations(outputs)
            assert_golden(stacked, case[f"s{step}_activations"][replica])
            assert same_bits(
                stack.unstack_activations(stacked, case["feature_batch"].tolist()), outputs
            )


def run_vectors(replica, replicas, case, collective=True):
    ops, topology = (
        tsg.distributed if collective else tsg,
        {"num_sparsecores_per_device": int(case["cores_per_chip"])},
    )
    state = [tensor(case[f"sharded_{slot}"][0, replica]) for slot in SLOTS]
    settings = [
        bool(case["multiply_linear_by_lr"]),
        *(float(case[key]) for key in ("beta", "lr_power", "l1", "l2")),
    ]
    settings += ["table", float(case["clip_min"]), float(case["clip_max"])]
    for step, lr in enumerate(case["lr"].tolist()):
        csr = [
            tensor(case[f"s{step}_{field}"][replica]) for field in sparsecore.CsrInput._fields[:4]
        ]
        minibatches = int(case[f"s{step}_num_minibatches"])
        grad = tensor(case[f"s{step}_activation_gradients"][replica])
        table = state[0].clone().requires_grad_()
        out = ops.sparse_dense_matmul_with_csr_input(
            *csr, table, minibatches, len(grad), **topology
        )
        assert_golden(out, case[f"s{step}_activations"][replica])
        out.backward(grad)
        dense = torch.zeros_like(tensor(case["table"][0]), dtype=torch.float64)
        dense[tensor(case[f"s{step}_touched_rows"]).long()] = tensor(
            case[f"s{step}_row_grad"]
        ).double()
        parts = dense.split(case["table_padded_rows"].tolist())
        want = stack_of(case).shard(
            [part[:rows] for part, rows in zip(parts, case["table_rows"], strict=True)]
        )
        assert_golden(table.grad, want[replica].cpu().numpy())
        arguments = (*csr, grad, tensor([lr]), *state, minibatches, *settings)
        updated = ops.sparse_dense_matmul_grad_with_ftrl_and_csr_input(*arguments, **topology)
        ops.sparse_dense_matmul_grad_with_ftrl_and_csr_input_(*arguments, **topology)
        assert same_bits(updated, state)
        for got, slot in zip(state, SLOTS, strict=True):
            assert_golden(got, case[f"sharded_{slot}"][step + 1, replica])


@each_golden("csr")
def test_op_vectors(name, case):
    if case["num_replicas"] == 1:
        run_vectors(0, 1, case, collective=False)
        run_vectors(0, 1, case)
    else:
        on_ranks(int(case["num_replicas"]), run_vectors, case)


def pack(ids, offsets, cores, **options):
    return sparsecore.convert_to_csr(
        tensor(ids), tensor(offsets), num_embeddings=16, num_sparsecores_per_device=cores, **options
    )


def test_a_wrong_topology():
    csr = pack([5, 2, 5, 1, 5, 6, 2], [0, 3, 5, 5, 7], cores=2)
    with pytest.raises(ValueError, match="another topology"):
        tsg.sparse_dense_matmul_with_csr_input(
            *csr[:4], torch.ones(16, 1), 1, 4, num_sparsecores_per_device=1
        )


@pytest.mark.parametrize("cores", [3, 4])
def test_skew(cores):
    csr, table = pack([0, 4, 8, 12], [0] + [4] * cores, cores), torch.arange(1.0, 17)[:, None]
    shards = sparsecore.shard_table(table, 1, cores, padding_value=torch.nan)
    out = tsg.sparse_dense_matmul_with_csr_input(
        *csr[:4], shards[0], 1, cores, num_sparsecores_per_device=cores
    )
    assert flat(out) == [1 + 5 + 9 + 13] + [0] * (cores - 1)
    assert torch.equal(sparsecore.unshard_table(shards, 16, cores), table)


def test_gradcheck():
    csr = pack([5, 2, 5, 1], [0, 3, 4], cores=2, combiner="sqrt_n", bucket_cuts=[3])
    assert gradcheck(
        lambda table: tsg.sparse_dense_matmul_with_csr_input(
            *csr[:4], table, 2, 2, num_sparsecores_per_device=2
        ),
        torch.randn(16, 2, dtype=torch.float64, requires_grad=True),
    )


def update(ops, csr, state, lr=0.1):
    settings = (1, False, 0.0, -0.5, 0.0, 0.0, "clicks")
    ops.sparse_dense_matmul_grad_with_ftrl_and_csr_input_(
        *csr[:4], torch.ones(1, 1), tensor([lr]), *state, *settings, num_sparsecores_per_device=1
    )


def test_the_in_place_op_makes_an_older_graph_stale():
    state = [torch.ones(16, 1) for _ in SLOTS]
    stale = (state[0] * torch.ones(1, requires_grad=True)).sum()
    update(tsg, pack([1], [0, 1], 1), state)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def one_rank_errs(rank, world):
    state, csr = [torch.ones(8, 1) for _ in SLOTS], pack([0, 1], [0, 2], 1, num_replicas=world)
    with pytest.raises(
        ValueError if rank else RuntimeError, match="table 'clicks': learning_rate is -1"
    ):
        update(tsg.distributed, csr, state, lr=-1.0 if rank == 1 else 0.1)
    csr.sorted_token_ids[0] = 8 * rank
    with pytest.raises(IndexError if rank else RuntimeError, match=r"sorted_token_ids\[0\] = 8"):
        update(tsg.distributed, csr, state)
    with pytest.raises(IndexError if rank else RuntimeError, match=r"sorted_token_ids\[0\] = 8"):
        tsg.distributed.sparse_dense_matmul_with_csr_input(
            *csr[:4], state[0], 1, 1, num_sparsecores_per_device=1
        )
    assert all(each.eq(1).all() for each in state)


def test_an_error_on_one_replica_raises_on_all():
    on_ranks(2, one_rank_errs)
