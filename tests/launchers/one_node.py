"""A real Slurm with one node, in namespaces of its own: it has only loopback, and nothing outlives it."""

import contextlib
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.launchers.hosts import LLM, until

SETTINGS = """\
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd.log
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
NodeName=localhost NodeAddr=127.0.0.1 CPUs=32 RealMemory=1000
PartitionName=all Nodes=localhost Default=YES State=UP
"""
# Slurm's name look-ups find nothing while 127.0.0.1 is the only address.
BOOT = """
set -e
hostname localhost
ip link set lo up
ip addr add 127.0.0.2/8 dev lo
munged --force --key-file=munge.key --socket="$PWD/munge.socket" --pid-file=munge.pid \
    --log-file=munge.log --seed-file=munge.seed
slurmctld
slurmd
echo up
read -r _
"""


class Slurm:
    def __init__(self, pid, settings):
        self._enter = ["nsenter", f"--target={pid}", "--net", "--uts", "--"]
        self._environment = {name: value for name, value in os.environ.items() if "SLURM" not in name}
        self._environment["SLURM_CONF"] = str(settings)

    def attempt(self, *command, **options):
        command = [*self._enter, *map(str, command)]
        return subprocess.run(command, env=self._environment, capture_output=True, text=True, **options)

    def run(self, *command, **options):
        result = self.attempt(*command, timeout=300, **options)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def submit(self, folder, *arguments):
        """Two processes share the node, and leave room for other jobs."""
        shape = ["--processes", 2, "-o", "nodes=1", "-o", "cpus-per-task=1"]
        number = self.run(*LLM, "launch", "slurm", *shape, *arguments, cwd=folder).split()[-1]
        return Job(self, number, folder / f"slurm-{number}.out")


class Job:
    def __init__(self, slurm, number, log):
        self._slurm, self.number, self._log = slurm, number, log

    def __getitem__(self, field):
        return re.search(
            rf"\b{field}=(.*?)( \S+=|\s*$)", self._slurm.run("scontrol", "show", "job", self.number), re.M
        )[1]

    def log(self):
        return self._log.read_text() if self._log.exists() else ""

    def ended(self):
        return self["JobState"] in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL")

    def limit(self, minutes):
        self._slurm.run("scontrol", "update", f"JobId={self.number}", f"TimeLimit={minutes}")

    def finish(self):
        """The state, the exit status and the number of requeues."""
        until(self.ended, 300, interval=0.5)
        return self["JobState"], int(self["ExitCode"].partition(":")[0]), int(self["Restarts"])


@contextlib.contextmanager
def running():
    missing = [name for name in ("slurmctld", "slurmd", "sbatch", "munged", "ip") if not shutil.which(name)]
    assert not missing and os.geteuid() == 0, (
        f"needs root and Slurm, see docs/development.md; missing: {missing}"
    )
    with tempfile.TemporaryDirectory(prefix="slurm-") as name:  # short, as a socket's path must be
        folder = Path(name)
        (folder / "slurm.conf").write_text(SETTINGS.format(folder=folder))
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        with subprocess.Popen(
            ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--kill-child", "bash", "-c", BOOT],
            cwd=folder,
            env=os.environ | {"SLURM_CONF": str(folder / "slurm.conf")},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        ) as machine:
            assert machine.stdout.readline(), "Slurm did not start"
            slurm = Slurm(machine.pid, folder / "slurm.conf")
            until(lambda: slurm.attempt("sinfo", "--noheader", "--format=%T").stdout == "idle\n")
            yield slurm
