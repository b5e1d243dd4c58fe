"""A secret reaches every process, and is in no command line, script, manifest or message."""

import os
import subprocess
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from llm.cli.launch import as_launched
from llm.launchers import job
from tests.helpers import thorough
from tests.launchers.hosts import FAKE_LLM, LLM, QUICK, SAVE_ON_TERM
from tests.launchers.test_arguments import LAUNCHERS, launch, prepare
from tests.launchers.test_kubernetes import parts

SECRET = "s3cr3t-4f9a1c"
SIGNED = f"https://example.com/a.jsonl?X-Goog-Signature={SECRET}"
BY_NAME = [name for name in LAUNCHERS if name != "kubernetes"]


def submitted(records):
    return "".join(file.read_text() for file in records.folder.glob("submitted"))


@pytest.mark.parametrize("launcher", BY_NAME)
def test_secrets_arrive_and_are_written_nowhere(cli, records, monkeypatch, launcher):
    monkeypatch.setenv("INNOCENT", f"{SECRET} a")
    given = [
        "--env",
        "INNOCENT",
        "--env",
        f"HF_TOKEN={SECRET} b",
        "--env",
        f"https_proxy=http://me:{SECRET}@proxy",
    ]
    command = ["--", *prepare([SIGNED])]
    printed = launch(cli, launcher, "--dry-run", *given, *command)
    # No name or value marks this one as a secret.
    ran = launch(cli, launcher, *given, "--env", f"UNMARKED={SECRET} c", *command)
    assert SECRET not in "".join([*printed, *ran, submitted(records)])
    assert records.starts() == ["0-0", "1-0"] and (launcher == "local" or "UNMARKED" in submitted(records))
    for start in records.starts():
        environment, arguments = records.environment(start), records.arguments(start)
        assert [environment[name] for name in ("INNOCENT", "HF_TOKEN", "UNMARKED")] == [
            f"{SECRET} {letter}" for letter in "abc"
        ]
        assert SECRET not in "".join(arguments)
        with monkeypatch.context() as host:
            host.setattr(os, "environ", environment)
            with as_launched(arguments) as revealed:
                assert revealed == prepare([SIGNED])
    assert not any(SECRET in file.read_text() for file in records.folder.glob(".home*/.llm-launch/*/*"))


@settings(max_examples=20)
@given(
    st.lists(st.sampled_from([SIGNED, f"a.b={SIGNED}", f"--url={SIGNED}2", "x=1", "env:HOME"]) | st.text())
)
def test_revealing_undoes_concealing(arguments):
    concealed, variables = job.conceal_arguments(arguments)
    assert SECRET not in "".join(concealed)
    with pytest.MonkeyPatch.context() as host:
        host.setattr(os, "environ", variables)
        assert job.reveal_arguments(concealed) == arguments


def test_llm_reads_an_argument_from_its_variable(cli, trained, monkeypatch):
    monkeypatch.setenv("LLM_SECRET_RUN", str(trained))
    assert "finished" in cli("status", "env:LLM_SECRET_RUN", "--json").out


@pytest.mark.parametrize(
    ("export", "flag"),
    [("NONE", "--export=LC_LLM_A"), ("PATH", "--export=PATH,LC_LLM_A"), ("ALL,B=1", "#!/bin/bash")],
)
def test_variables_get_through_a_slurm_job_that_inherits_none(cli, records, export, flag):
    launch(cli, "slurm", "-o", f"export={export}", "--env", "A=1", *QUICK)
    assert submitted(records).splitlines()[0] == flag


def test_a_printed_script_takes_a_secret_from_whoever_submits_it(cli, records):
    script = launch(cli, "slurm", "--dry-run", "--env", f"HF_TOKEN={SECRET}", *QUICK).out
    environment = {name: value for name, value in os.environ.items() if name != "HF_TOKEN"}
    result = subprocess.run(["sbatch"], input=script, text=True, env=environment, capture_output=True)
    assert "HF_TOKEN is not set" in result.stderr and not records.starts()
    subprocess.run(["sbatch"], input=script, text=True, env=environment | {"HF_TOKEN": SECRET})
    assert records.environment("1-0")["HF_TOKEN"] == SECRET


def test_a_tpu_job_does_not_start_without_its_variables(cli, records, monkeypatch):
    monkeypatch.setenv("NO_ACCEPT_ENV", "1")
    assert "AcceptEnv" in launch(cli, "tpu-vm", "--env", "A=1", *QUICK, status=2).err
    assert not records.starts()


@pytest.mark.parametrize(
    ("launcher", "rest", "fix"),
    [
        ("kubernetes", ["--env", f"HF_TOKEN={SECRET}", *QUICK], "--secret"),
        ("kubernetes", ["--env", "INNOCENT", *QUICK], "--secret"),
        ("kubernetes", ["--secret", f"HF_TOKEN={SECRET}", *QUICK], "not its values"),
        ("kubernetes", ["--patch", "patch.yaml", *QUICK], "--secret"),
        ("kubernetes", ["--", *prepare([SIGNED])], "env:LLM_SECRET_URL"),
        ("kubernetes", ["-o", f"token={SECRET}", *QUICK], "configuration"),
        ("slurm", ["-o", f"export=ALL,WANDB_API_KEY={SECRET}", *QUICK], "--env NAME"),
        ("slurm", ["--env", f"HF TOKEN={SECRET}", *QUICK], "NAME=VALUE"),
        ("slurm", ["--env", "hf_s3cr3t", *QUICK], "not set"),
    ],
)
def test_what_would_show_a_secret_is_refused(cli, records, tmp_path, monkeypatch, launcher, rest, fix):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("INNOCENT", SECRET)
    Path("patch.yaml").write_text(f"container: {{env: [{{name: WANDB_API_KEY, value: {SECRET}}}]}}")
    result = launch(cli, launcher, "--dry-run", *rest, status=2)
    assert fix in result.err and "s3cr3t" not in result.err + result.out


def test_kubernetes_takes_secrets_by_name(cli):
    plain = [
        "--env",
        "HF_HUB_DISABLE_IMPLICIT_TOKEN=1",
        "--env",
        "GOOGLE_APPLICATION_CREDENTIALS=/keys/a.json",
    ]
    command = ["--", *prepare(["env:LLM_SECRET_URL"])]
    text = launch(cli, "kubernetes", "--dry-run", "--secret", "hub", "--secret", "logs", *plain, *command).out
    container = parts(yaml.safe_load(text))[2]
    assert container["envFrom"] == [{"secretRef": {"name": "hub"}}, {"secretRef": {"name": "logs"}}]
    assert container["args"] == command[1:]


@pytest.mark.processes
@pytest.mark.parametrize("launcher", [thorough("local"), "tpu-vm"])
def test_a_launcher_that_stays_takes_secrets_off_its_own_command_line(records, launcher):
    options = ["--program", FAKE_LLM, "--env", f"ACT={SAVE_ON_TERM}", f"--env=HF_TOKEN={SECRET}"]
    command = [*LLM, "launch", launcher, *LAUNCHERS[launcher], *options, "--", *prepare([SIGNED])]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL) as process:
        try:
            pids = [process.pid, *records.idle("0-0", "1-0")]
            assert not any(SECRET in Path(f"/proc/{pid}/cmdline").read_text() for pid in pids)
        finally:
            process.terminate()
    assert process.returncode == 75
    assert {SECRET, SIGNED} <= set(records.environment("1-0").values())
