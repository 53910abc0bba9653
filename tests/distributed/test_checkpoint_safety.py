"""Whatever happens to a save or a load, one whole checkpoint and one whole model remain."""

import copy
import datetime
import errno
import itertools
import json
import os
import pickle
import re
import resource
import shutil
import signal
import sys
import zlib

import pytest
import torch
import torch.distributed as dist
from helpers import same_bits, snapshot
from processes import ROOT
from ranks import on_ranks, processes
from torch.testing import assert_close

import torch_sparsegrad as tsg
from torch_sparsegrad._checkpoint import folder, saving, tensor_files
from torch_sparsegrad._checkpoint.optimizer_state import placed
from torch_sparsegrad._migrations.dcp_index import read_index
from torch_sparsegrad._tables import store
from torch_sparsegrad.distributed import ShardedEmbeddingBag, load, load_for_serving, save

pytestmark = pytest.mark.cpu_only


def filled(value, rows=6):
    """Returns a model and its optimizer, with every weight and accumulator set to `value`."""
    model = torch.nn.Sequential(ShardedEmbeddingBag(rows, 2), torch.nn.Linear(2, 1))
    optimizer = tsg.optim.Adagrad(model.parameters(), initial_accumulator_value=value)
    for parameter in model.parameters():
        parameter.data.fill_(value)
    return model, optimizer


def value_of(optimizer):
    (value,) = torch.cat([tensor.flatten() for tensor in snapshot(optimizer)]).unique().tolist()
    return value


def stored_value(path):
    model, optimizer = filled(0)
    load(path, model, optimizer)
    return value_of(optimizer)


def data_folders(path):
    return len(list(path.glob("data-*")))


def in_a_process(function, *arguments):
    process = processes.Process(target=function, args=arguments)
    process.start()
    return process


def exit_code(process):
    process.join(120)
    process.kill()
    return process.exitcode


FILE_EVENTS = ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.listdir", "os.scandir")
RAISED, SURVIVED, NEVER_REACHED = 10, 11, 12


def inject(position, kills):
    """Makes file operation number `position` fail, or kill the process if `kills` is true.

    Returns a list, which gets an entry when the fault occurs.
    """
    counter, hits, fsync = itertools.count(), [], os.fsync

    def audit(event, arguments):
        is_import = event == "open" and ".py" in str(arguments[0])
        counts = event in (*FILE_EVENTS, "fcntl.flock", "write") and not is_import
        if counts and next(counter) == position:
            hits.append(event)
            if kills:
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError(errno.EIO, "an injected fault")

    os.fsync = lambda descriptor: (sys.audit("write", descriptor), fsync(descriptor))
    sys.addaudithook(audit)
    return hits


def save_with_a_fault(path, value, position, kills):
    run, hits = filled(value), inject(position, kills)
    try:
        save(path, *run)
    except OSError as error:
        os._exit(RAISED if "an injected fault" in str(error) else 1)
    os._exit(SURVIVED if hits else NEVER_REACHED)


@pytest.mark.parametrize("kills", [False, True], ids=["failure", "kill"])
def test_a_fault_at_each_file_operation_leaves_the_old_or_the_new(tmp_path, kills):
    outcomes = set()
    for position in itertools.count():
        save(tmp_path, *filled(1))
        assert data_folders(tmp_path) == 1
        code = exit_code(in_a_process(save_with_a_fault, tmp_path, 2, position, kills))
        value = stored_value(tmp_path)
        if code == NEVER_REACHED:
            break
        assert code in ([-signal.SIGKILL] if kills else [RAISED, SURVIVED])
        assert value == 2 or (value == 1 and code != SURVIVED)
        assert kills or value == 2 or data_folders(tmp_path) == 1
        outcomes.add(value)
    assert position > 15 and outcomes == {1, 2}


def fail_on_one_rank(rank, world, path, culprit):
    """Saves repeatedly, with a fault on rank `culprit` one file operation later each time."""
    position, left = 0, [-1]

    def audit(event, arguments):
        if event in FILE_EVENTS and str(path) in str(arguments[0]):
            left[0] -= 1
            if left[0] == -1:
                raise OSError(errno.EIO, "an injected fault")

    sys.addaudithook(audit)
    while True:
        save(path, *filled(1))
        left[0], failed = position if rank == culprit else -1, False
        try:
            save(path, *filled(2))
        except (OSError, RuntimeError) as error:
            failed = "an injected fault" in str(error) or pytest.fail(str(error))
        verdicts, unused, left[0] = [None] * world, left[0] >= 0, -1
        dist.all_gather_object(verdicts, (failed, unused))
        assert verdicts[0][0] == verdicts[1][0] and stored_value(path) in (
            [1, 2] if failed else [2]
        )
        if verdicts[culprit][1]:
            return position
        position += 1


@pytest.mark.parametrize("culprit", [0, 1])
def test_a_failure_on_one_rank_raises_on_all(tmp_path, culprit):
    assert on_ranks(2, fail_on_one_rank, tmp_path, culprit)[0] > (0 if culprit else 5)


def kill_one_rank(rank, world, path, victim, position):
    run = filled(2)
    if rank == victim:
        inject(position, kills=True)
    with pytest.raises((RuntimeError, OSError), match=r"(?i)closed|reset|timed out|No such"):
        save(path, *run)


@pytest.mark.parametrize(("victim", "position"), [(0, 4), (0, 11), (1, 0), (1, 1)])
def test_a_killed_rank_leaves_the_old_checkpoint(tmp_path, victim, position):
    save(tmp_path, *filled(1))
    on_ranks(2, kill_one_rank, tmp_path, victim, position, timeout=10, may_die=[victim])
    assert stored_value(tmp_path) == 1


def save_in_step(path, value, barrier, rounds):
    run = filled(value)
    for _ in range(rounds):
        barrier.wait(60)
        save(path, *run)
        barrier.wait(60)


def test_simultaneous_saves_and_loads(tmp_path):
    save(tmp_path, *filled(1))
    barrier, rounds = processes.Barrier(3), 200
    savers = [in_a_process(save_in_step, tmp_path, value, barrier, rounds) for value in (1, 2)]
    for _ in range(rounds):
        barrier.wait(60)
        assert stored_value(tmp_path) in (1, 2)
        barrier.wait(60)
        assert stored_value(tmp_path) in (1, 2) and data_folders(tmp_path) == 1
    assert list(map(exit_code, savers)) == [0, 0]


def test_a_save_does_not_wait_for_ever(tmp_path, monkeypatch):
    save(tmp_path, *filled(1))
    monkeypatch.setattr(folder, "_LONGEST_WAIT_SECONDS", 0)
    with folder.reading(tmp_path), pytest.raises(TimeoutError, match="another save or load"):
        save(tmp_path, *filled(2))


def save_past_a_size_limit(path):
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
    for _ in range(3):
        with pytest.raises(OSError, match="File too large"):
            save(path, *filled(2, rows=100_000))


def test_a_full_disk_is_named_and_leaves_nothing_behind(tmp_path):
    save(tmp_path, *filled(1))
    assert exit_code(in_a_process(save_past_a_size_limit, tmp_path)) == 0
    assert data_folders(tmp_path) == 1 and stored_value(tmp_path) == 1


def save_without_some_rows(rank, world, path):
    save(path / "0", *filled(1))
    run, alone = filled(2), [dist.new_group([each]) for each in range(world)][rank]
    with pytest.raises((OSError, RuntimeError), match="a file system that they share"):
        save(path / str(rank), *run)
    with pytest.raises(RuntimeError, match=r"0.weight has 2 shards, but only 1 rank"):
        save(path / "0", *run, group=alone)
    dist.destroy_process_group()
    with pytest.raises(RuntimeError, match="before destroy_process_group"):
        save(path / "0", *run)


def test_a_save_that_lacks_rows_is_refused(tmp_path):
    on_ranks(2, save_without_some_rows, tmp_path, timeout=10)
    assert stored_value(tmp_path / "0") == 1


def test_another_programs_manifest_is_not_overwritten(tmp_path):
    (tmp_path / "manifest.json").write_text('{"name": "mine"}')
    with pytest.raises(FileExistsError, match="is not a checkpoint's"):
        save(tmp_path, *filled(1))
    assert os.listdir(tmp_path) == ["manifest.json"]


def test_a_checkpoint_that_lacks_rows_changes_nothing(tmp_path, monkeypatch):
    def write_fewer(path, arrays):
        short = {"0.weight": store.Array(arrays["0.weight"].values[:-1])}
        return tensor_files.write_file(path, arrays | short)

    with monkeypatch.context() as patch:
        patch.setattr(saving, "write_file", write_fewer)
        save(tmp_path, *filled(1))
    model, optimizer = filled(0)
    for action in (load, lambda path, model, _: load_for_serving(path, model)):
        with pytest.raises(RuntimeError, match=r"it lacks the 6 rows of 0.weight"):
            action(tmp_path, model, optimizer)
    assert value_of(optimizer) == 0


def test_a_hook_that_raises_undoes_the_load(tmp_path):
    save(tmp_path, *filled(1))
    model, optimizer = filled(0)

    def dislike(module, keys):
        if module[1].bias.item() == 1:
            raise KeyError("the user's own")

    model.register_load_state_dict_post_hook(dislike)
    with pytest.raises(KeyError, match="the user's own"):
        load(tmp_path, model, optimizer)
    assert value_of(optimizer) == 0


@pytest.mark.parametrize("fault", [KeyboardInterrupt, OSError])
def test_an_interrupted_load_finishes(tmp_path, monkeypatch, fault):
    save(tmp_path, *filled(1))
    read, counter, (model, optimizer) = tensor_files.TensorFile.blocks, itertools.count(), filled(0)

    def flaky(reader, key):
        if next(counter) == 1:
            raise fault
        return read(reader, key)

    monkeypatch.setattr(tensor_files.TensorFile, "blocks", flaky)
    if fault is OSError:
        load(tmp_path, model, optimizer)
    else:
        with pytest.raises(KeyboardInterrupt):
            load(tmp_path, model, optimizer)
    assert value_of(optimizer) == 1


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def renew_checksums(path):
    manifest = json.loads((path / "manifest.json").read_text())
    body = manifest["body"]
    body["files"] = {n: zlib.crc32((path / body["data"] / n).read_bytes()) for n in body["files"]}
    manifest["checksum"] = zlib.crc32(json.dumps(body, sort_keys=True).encode())
    (path / "manifest.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize("part", ["index", "block"])
def test_no_part_of_a_checkpoint_of_format_1_runs_code(tmp_path, part):
    path, code = tmp_path / "checkpoint", MakesAFolder(tmp_path / "made")
    shutil.copytree(ROOT / "tests/released/format_1/checkpoint", path)
    (data,) = path.glob("data-*")
    if part == "index":
        (data / ".metadata").write_bytes(pickle.dumps(code))
    else:
        torch.save(code, data / read_index(data)["rest"].file)
    renew_checksums(path)
    model, optimizer = filled(0)
    for action in (load, lambda path, model, _: load_for_serving(path, model)):
        with pytest.raises(RuntimeError, match=r"names posix.mkdir|could run code"):
            action(path, model, optimizer)
    assert not (tmp_path / "made").exists() and value_of(optimizer) == 0


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_without_locks_a_load_reads_and_a_save_says_why_not(tmp_path, monkeypatch, number):
    def flock(file, kind):
        raise OSError(number, os.strerror(number))

    save(tmp_path, *filled(1))
    monkeypatch.setattr(folder.fcntl, "flock", flock)
    with pytest.raises(OSError, match=r"has no flock.*-o flock"):
        save(tmp_path, *filled(2))
    assert stored_value(tmp_path) == 1
    assert load_for_serving(tmp_path, filled(0)[0])[1].bias.item() == 1


def wait_for_a_lock(rank, world, path):
    group = dist.new_group(timeout=datetime.timedelta(seconds=6))
    with pytest.raises((TimeoutError, RuntimeError), match=r"another save or load .* 3 seconds"):
        save(path, torch.nn.Linear(1, 1), group=group)


def test_the_wait_for_a_lock_ends_before_the_groups_timeout(tmp_path):
    save(tmp_path, *filled(1))
    with folder.reading(tmp_path):
        on_ranks(2, wait_for_a_lock, tmp_path)


TORCHS = {
    name: lambda parameters, name=name: getattr(torch.optim, name)(parameters, lr=0.1)
    for name in torch.optim.__all__
    if name[0].isupper() and name != "Optimizer"
} | {
    "SGD": lambda parameters: torch.optim.SGD(parameters, lr=0.1, momentum=0.9),
    "sparse SGD": lambda parameters: torch.optim.SGD(parameters, lr=0.1, momentum=0.9),
    "LBFGS": lambda parameters: torch.optim.LBFGS(parameters, lr=0.1, max_iter=1),
}


def resume_torchs_optimizers(rank, world, path):
    def start(name):
        table = ShardedEmbeddingBag(7, 3, sparse="parse" in name)
        return table, TORCHS[name](table.parameters())

    def step(table, optimizer):
        def loss():
            optimizer.zero_grad()
            (result := table(torch.tensor([[rank, 3, 6]])).sin().sum()).backward()
            return result

        optimizer.step(loss)
        return table.weight.detach().clone()

    refused = []
    for name in TORCHS:
        unbroken, resumed = start(name), start(name)
        try:
            for _ in range(3):
                step(*unbroken)
            save(path, *unbroken)
        except (RuntimeError, ValueError) as error:
            assert re.search("cannot be stored by the rows|needs all rows of a table", str(error))
            refused.append(name)
            continue
        load(path, *resumed)
        assert torch.equal(step(*resumed), step(*unbroken)), name
    return sorted(refused)


def test_each_of_torchs_optimizers_resumes_or_is_refused(tmp_path):
    assert resume_torchs_optimizers(0, 1, tmp_path) == []
    refused = on_ranks(2, resume_torchs_optimizers, tmp_path)
    assert refused == [["Adafactor", "LBFGS", "Muon", "sparse SGD"]] * 2


def test_state_that_is_kept_elsewhere_is_refused(tmp_path):
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.Adam(model.parameters())
    optimizer.register_state_dict_post_hook(lambda _, state: state | {"slow weights": 1})
    with pytest.raises(TypeError, match=r"Adam keeps state outside.* as extra"):
        save(tmp_path, model, optimizer)


@pytest.mark.parametrize("options", [{}, {"capturable": True}, {"fused": True}])
def test_state_lands_where_torch_puts_it(options):
    """The meta device stands in for a GPU."""
    parameter = torch.ones(1, device="meta")
    saved = {"step": torch.tensor(1.0), "exp_avg": torch.ones(1)}
    optimizer = torch.optim.Adam([parameter])
    groups = [optimizer.state_dict()["param_groups"][0] | options]
    optimizer.load_state_dict({"state": {0: copy.deepcopy(saved)}, "param_groups": groups})
    for key, value in saved.items():
        assert (
            placed(value, key, groups[0], parameter).device
            == optimizer.state[parameter][key].device
        )


@pytest.mark.parametrize("name", ["Adagrad", "SparseAdam"])
def test_our_optimizer_takes_over_from_torchs_of_its_name(tmp_path, name):
    tables = [tsg.nn.EmbeddingBag(5, 2) for _ in range(2)]
    runs = [
        (t, getattr(m, name)(t.parameters()))
        for t, m in zip(tables, (torch.optim, tsg.optim), strict=True)
    ]
    for step, (table, optimizer) in enumerate([runs[0], *runs]):
        table(torch.tensor([[1, 2]])).sin().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == 0:
            save(tmp_path, *runs[0])
            load(tmp_path, *runs[1])
    assert_close(tables[0].weight, tables[1].weight)


def test_settings_that_we_lack_stop_a_load_before_it_starts(tmp_path):
    model = filled(1)[0]
    save(tmp_path, model, torch.optim.SGD(model.parameters(), momentum=0.9))
    model = filled(0)[0]
    optimizer = tsg.optim.SGD(model.parameters())
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=r"momentum is 0.9"):
        load(tmp_path, model, optimizer)
    assert same_bits(before, snapshot(optimizer))
