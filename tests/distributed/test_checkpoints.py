import errno

import pytest

from testing.hosts import Hosts
from testing.io_faults import Faults

pytestmark = pytest.mark.hosts

# Each case breaks what the second host writes or reads, and then the two must still be in step.
PROGRAM = """
import pathlib, sys
import jax, numpy as np
from llm.checkpoint import restoring, saving
from llm.distributed import hosts
hosts.start()
folder, x = pathlib.Path(sys.argv[1]), np.arange(4000, dtype=np.float32)
split = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("x",)), jax.P("x"))
tree = {"x": jax.make_array_from_callback(x.shape, split, lambda index: x[index])}
like = {"x": jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=split)}

def save(step):
    saver = saving.Saver(folder)
    try:
        saver.save(step, {"params": tree})
    finally:
        saver.close()

def restore(step):
    (shard,) = restoring.restore(folder, step, "params", like)["x"].addressable_shards
    assert np.array_equal(shard.data, x[shard.index])

def case(action, step):
    try:
        action(step)
        print("passed")
    except Exception as error:
        print(type(error).__name__)

for step in range(1, 7):
    case(save, step)
    if step != 2:
        case(restore, step)
if hosts.is_process_0():
    for path in folder.glob("1/params/ocdbt.process_1/d/*"):
        path.write_bytes(bytes(path.stat().st_size))
hosts.gather()
case(restore, 1)
sys.exit()
"""


def test_all_hosts_raise_the_same_kind_of_error(tmp_path, monkeypatch):
    faults = Faults(tmp_path)
    faults.fail("1.*process_1/*", "write", errno.EIO, times=1)
    faults.fail("2.*process_1/*", "write", errno.ENOSPC)
    faults.fail("3/*process_1/*", "read", errno.EIO, times=1)
    faults.fail("4/*process_1/*", "read", errno.EIO)
    faults.fail("5/*process_1/*", "open", errno.EACCES)
    faults.fail("6/*process_1/*", "open", errno.ENOENT, times=1)
    for name, value in faults.env.items():
        monkeypatch.setenv(name, value)
    with Hosts([tmp_path], before=dict.fromkeys((0, 1), PROGRAM)) as job:
        assert job.statuses() == [0, 0]
        expected = ["passed passed", "Fault", "passed passed", "passed Fault", "passed UserError"]
        expected += ["passed passed", "Unreadable"]
        for host in (0, 1):
            lines = job.log(host, "out").splitlines()
            assert [line for line in lines if line.isalpha()] == " ".join(expected).split()
