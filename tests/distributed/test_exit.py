"""A rank whose last act is a collective exits cleanly."""

import pytest
from processes import TORCHRUN, python

pytestmark = [pytest.mark.toolchain, pytest.mark.cpu_only]

# The program lets gloo's threads run only when the main thread sleeps, and get the GIL only when
# the main thread gives it up. So the last collective's worker is still waiting for the GIL at exit.
PROGRAM = """
import os, sys, time
import torch
import torch.distributed as dist
import torch_sparsegrad as tsg

dist.init_process_group("gloo")
model = torch.nn.Sequential(tsg.distributed.ShardedEmbeddingBag(100, 4), torch.nn.Linear(4, 1))
parallel = tsg.distributed.data_parallel(model)
parallel(torch.randint(100, (4, 2))).sum().backward()

cores = sorted(os.sched_getaffinity(0))
for thread in map(int, os.listdir("/proc/self/task")):
    os.sched_setaffinity(thread, [cores[dist.get_rank() % len(cores)]])
    if thread != os.getpid():
        os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
sys.setswitchinterval(100)

{ending}
until = time.monotonic() + 0.3
while time.monotonic() < until:
    pass
"""
ENDINGS = {
    "our collective": "model[0].full_weight()",
    "torch's collective": "dist.all_reduce(torch.ones(1))",
    "a destroyed group": "model[0].full_weight(); dist.destroy_process_group()",
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_rank_does_not_abort_at_exit(ending, tmp_path):
    (tmp_path / "rank.py").write_text(PROGRAM.format(ending=ENDINGS[ending]))
    result = python(*TORCHRUN, "rank.py", cwd=tmp_path, check=False, timeout=120)
    assert result.returncode == 0, result.stderr
