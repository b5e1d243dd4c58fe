"""Soak test: breaks one run again and again, and compares its end with an unbroken run.

The faults are kills, SIGTERM, I/O errors that pass or last, a full disk, and changes of hosts and batch size.
No launcher helps. After each, it checks the exit statuses, and that no checkpoint is lost that should stay.
"""

import argparse
import collections
import errno
import json
import math
import os
import random
import re
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path

from llm.checkpoint.files import saved_steps
from testing import synthetic
from testing.hosts import Hosts, losses, saving
from testing.io_faults import Faults

LIMIT = 30  # seconds for the survivors of a kill to exit
EVERY, KEEP, MILESTONE = 5, 2, 40
LENGTH, DEVICES, BATCHES = 32, 2, (4, 8, 12)
FAULTS = {
    "SIGKILL": 5,
    "SIGTERM": 3,
    "a passing I/O error": 4,
    "a lasting I/O error": 3,
    "a full disk": 2,
    "a change of hosts": 2,
    "a change of batch": 2,
}
WHILE_RESTORING = (("run/checkpoints/*", "open read"), ("run/run.json", "open read"))
WHILE_TRAINING = (
    ("corpus/*", "open read"),
    ("run/checkpoints/*", "create write"),
    ("run/checkpoints/*", "rename"),
    ("run/checkpoints/*", "unlink"),
    ("run/*run.json*", "create write rename"),
    ("run/metrics.jsonl", "write fsync"),
)


class Soak:
    def __init__(self, folder: Path, seed: int) -> None:
        self.run = folder / "run"
        self.random = random.Random(seed)
        self.io = Faults(folder)
        os.environ |= self.io.env | {
            "LLM_RETRY_SECONDS": "0.5",
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        self.command = ["train", "gpt-tiny", synthetic.write_corpus(folder / "corpus", 1_000_000, 512)]
        self.command += [f"data.seq_len={LENGTH}", "train.tokens=1e8", "schedule.warmup_tokens=2000"]
        self.command += ["train.microbatch_size=4", "train.dropout=0.1", "eval.every=0", "log.every=1"]
        # The run's end is rounded up to a whole batch, so a decay to there would depend on the batch size.
        self.command += ["schedule.decay_tokens=1e6"]
        # Smaller batches are stages. A fixed batch compiles to another step, which rounds the gradient's norm
        # differently now and then.
        self.command += [f"train.batch_size={max(BATCHES)}"]
        self.hosts, self.batch = DEVICES, BATCHES[1]
        self.batches: dict[int, int] = {}  # by the checkpoint from which each launch took it
        self.ever_saved: set[int] = set()
        self.job: Hosts | None = None
        self.counts = collections.Counter[str]()
        self.exits: list[float] = []  # seconds from each kill until the survivor had exited

    def start(self, *more: object) -> Hosts:
        """The job that is running, or a new one."""
        if not self.job:
            first = self.newest()
            self.batches = {step: size for step, size in self.batches.items() if step < first}
            self.batches[first] = self.batch
            saves = f"checkpoint={{every: {EVERY}, keep: {KEEP}, keep_every: {MILESTONE}}}"
            stages = f"train.stages=[[{self.batch}, 1e9]]"
            arguments = [*self.command, saves, stages, "--out", self.run, *more]
            self.job = Hosts(arguments, self.hosts, DEVICES // self.hosts)
            self.counts["launches"] += 1
        return self.job

    def newest(self) -> int:
        return max(saved_steps(self.run / "checkpoints"), default=0)

    def train_a_while(self) -> Hosts:
        job = self.start()
        steps = job.log(0).count("\nstep ") + self.random.randint(1, 3 * EVERY)
        job.until(lambda: job.log(0).count("\nstep ") >= steps)
        return job

    def end(self, allowed: set[int]) -> list[int]:
        """Waits for the job to end, and checks what it has left."""
        assert self.job
        job, self.job = self.job, None
        with job:
            statuses = job.statuses(20 * LIMIT)
            self.io.clear()
            assert set(statuses) <= allowed, f"the job ended with {statuses}"
            began = re.search(r"(?:Training|Resuming:) steps (\d+) to", job.log(0))
            assert not began or int(began[1]) == max(self.batches) + 1, (
                "it did not take the newest checkpoint"
            )
            saved = set(saved_steps(self.run / "checkpoints"))
            self.ever_saved |= saved | set(map(int, re.findall(r"Saved step (\d+)", job.log(0))))
            wanted = {*sorted(self.ever_saved)[-KEEP:], *range(MILESTONE, self.newest() + 1, MILESTONE)}
            assert wanted <= saved, f"the checkpoints {sorted(wanted - saved)} are lost"
            assert not list(self.run.glob("set-aside/*/[0-9]*")), "a sound checkpoint was set aside"
        return statuses

    def kill(self) -> list[int]:
        """Only after the job has formed: before that, only a launcher can end the other hosts."""
        moment = self.random.choice(("starting", "saving", "saving", "training", "training"))
        job = self.start() if moment == "starting" else self.train_a_while()
        job.until(lambda: saving(self.run) if moment == "saving" else "Execution:" in job.log(0))
        time.sleep(self.random.uniform(0, 1 if moment == "starting" else 0.1))
        self.random.choice(job.processes).kill()
        killed = time.monotonic()
        self.counts["kills during a save"] += saving(self.run)
        statuses = self.end({-signal.SIGKILL, os.EX_UNAVAILABLE})
        if self.hosts > 1:
            self.exits.append(time.monotonic() - killed)
        return statuses

    def terminate(self) -> list[int]:
        self.random.choice(self.train_a_while().processes).terminate()
        statuses = self.end({os.EX_TEMPFAIL})
        assert self.newest() == max(losses(self.run)), "the last step was not saved"
        return statuses

    def fail(self, pattern: str, kinds: str, error: int, times: int | None) -> list[int]:
        """A job may outlive an error that passes. It must then go on to save."""
        rule = self.io.fail(pattern, kinds, error, self.random.randrange(3), times)
        job, saves = self.start(), None
        deadline = time.monotonic() + 20 * LIMIT
        while all(process.poll() is None for process in job.processes):
            assert time.monotonic() < deadline, f"the job hangs\n{job.log(0)[-2000:]}"
            if times and rule.failed:
                saves = job.log(0).count("Saved step") if saves is None else saves
                if job.log(0).count("Saved step") >= saves + 2:
                    self.io.clear()
                    self.counts["I/O errors outlived"] += 1
                    return []
            time.sleep(0.01)
        assert rule.failed, f"the job ended by itself\n{job.log(0)[-2000:]}"
        return self.end({os.EX_UNAVAILABLE})

    def inject(self, fault: str) -> str:
        if fault == "SIGKILL":
            return f"exit {self.kill()}"
        if fault == "SIGTERM":
            return f"exit {self.terminate()}"
        if fault == "a full disk":
            self.train_a_while()
            return f"exit {self.fail('run/*', 'create write mkdir', errno.ENOSPC, None)}"
        if "I/O error" in fault:
            restoring = not self.job and self.newest() and self.random.random() < 0.4
            site = self.random.choice(WHILE_RESTORING if restoring else WHILE_TRAINING)
            if not restoring:
                self.train_a_while()
            error = self.random.choice((errno.EIO, errno.ESTALE))
            statuses = self.fail(*site, error, 1 if "passing" in fault else None)
            return f"{errno.errorcode[error]} at {site}; " + (f"exit {statuses}" if statuses else "outlived")
        if self.job:
            self.terminate()
        if fault == "a change of hosts":
            self.hosts = DEVICES + 1 - self.hosts
        else:
            self.batch = self.random.choice([size for size in BATCHES if size != self.batch])
        self.train_a_while()
        return f"batch {self.batch}"

    def finish(self) -> tuple[dict[int, float], dict[int, float]]:
        """The losses of this run, and of one that has the same batch sizes as stages and is never broken."""
        if self.job:
            self.terminate()
        last = self.newest() + 2 * EVERY
        self.start("--until", last)
        self.end({0})
        stages, tokens, ends = [], 0, [*list(self.batches)[1:], last]
        for (first, size), end in zip(self.batches.items(), ends, strict=True):
            tokens += (end - first) * size * LENGTH
            stages.append([size, tokens])
        batch = [f"train.stages={json.dumps(stages)}"]
        unbroken = self.run.with_name("unbroken")
        with Hosts([*self.command, *batch, "--out", unbroken, "--until", last], 1, DEVICES) as job:
            assert job.statuses(3600) == [0]
        return losses(self.run), losses(unbroken)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--minutes", type=float, default=math.inf, help="inject no fault after this long")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        soak = Soak(Path(name), options.seed)
        faults = soak.random.choices(list(FAULTS), list(FAULTS.values()), k=options.faults)
        deadline = time.monotonic() + 60 * options.minutes
        try:
            for number, fault in enumerate(faults, 1):
                outcome = soak.inject(fault)
                soak.counts.update(["faults", fault])
                print(
                    f"{number}: {fault}, {soak.hosts} host(s): {outcome}; saved {soak.newest()}", flush=True
                )
                if time.monotonic() > deadline:
                    break
            ours, unbroken = soak.finish()
        finally:
            if soak.job:
                soak.job.__exit__(None)
    print(", ".join(f"{what}: {count}" for what, count in soak.counts.items()))
    print(f"Of {len(soak.ever_saved)} checkpoints, none was lost that should have stayed.")
    if exits := soak.exits:
        print(f"A kill's survivor exited in {statistics.median(exits):.1f} s, at most {max(exits):.1f} s.")
    different = sorted(step for step in ours | unbroken if ours.get(step) != unbroken.get(step))
    for step in different[:1] + different[-1:]:
        print(f"Step {step} has loss {ours.get(step)}, and {unbroken.get(step)} in the unbroken run.")
    print(f"Of {len(unbroken)} steps' losses, {len(different)} differ from an unbroken run's.")
    sys.exit(bool(different) or max(exits, default=0) > LIMIT)


if __name__ == "__main__":
    main()
