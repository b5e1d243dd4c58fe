"""What the user typed reaches every host. The generated scripts and manifests really run."""

import shutil
import subprocess

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.launchers.hosts import FAKE_LLM, QUICK, TRAIN

LAUNCHERS = {
    "local": ["--processes", "2"],
    "slurm": ["--processes", "2"],
    "kubernetes": ["--processes", "2", "--image", "llm:1"],
    "tpu-vm": ["--tpu", "pod"],
}
AWKWARD = [
    *["", " ", "two  spaces", "it's", '"quoted"', "back\\slash\\", "\\x41", "`id`", "a;b"],
    *["*", "~", "{a,b}", "!!"],
    *["$", "$$", "$HOME", "${HOME}", "$(LLM_PROCESSES)", "$$(LLM_PROCESSES)", "$(echo x)", "$'a'", "%j"],
    *["a\nb\n", "a\r\nb", "\t", "\nEND\n", "\n#SBATCH --ntasks=1\n", "# note", "@COMMAND@", "@RESTARTS@"],
    *["naïve", "日本語", "😀", "\x85", "\u2028", "\ufeff", "\x01\x7f", "é1", "--", "-n", "--dry-run"],
    *["1e6", "007", "no", "null", "a: b", "[1]", "---"],
]  # fmt: skip
WORDS = st.lists(
    st.sampled_from(AWKWARD) | st.text(st.characters(codec="utf-8", min_codepoint=1), max_size=4), max_size=4
).map("".join)


def prepare(words):
    return ["data", "prepare", "--tokenizer", "t.model", "--out", "gs://bucket/corpus", "--", "in", *words]


def launch(cli, launcher, *rest, status=0):
    return cli("launch", launcher, *LAUNCHERS[launcher], "--program", FAKE_LLM, *rest, status=status)


def assert_arrived(records, words):
    assert records.starts() == ["0-0", "1-0"]
    for start in records.starts():
        assert records.arguments(start) == prepare(words)
        assert records.environment(start)["NOTE"] == "".join(words)


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_arguments_and_variables_arrive_unchanged(cli, records, launcher):
    launch(cli, launcher, "--env", "NOTE=" + "".join(AWKWARD), "--", *prepare(AWKWARD))
    assert_arrived(records, AWKWARD)


@pytest.mark.thorough
@pytest.mark.parametrize("launcher", LAUNCHERS)
@settings(max_examples=3, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(words=st.lists(WORDS, min_size=20, max_size=20))
def test_random_words_arrive_unchanged(cli, records, launcher, words):
    shutil.rmtree(records.folder)
    records.folder.mkdir()
    launch(cli, launcher, "--env", "NOTE=" + "".join(words), "--", *prepare(words))
    assert_arrived(records, words)


@pytest.mark.parametrize(
    ("launcher", "reader"),
    [
        ("local", "bash"),
        ("slurm", "sbatch"),
        ("kubernetes", "kubectl create --filename=-"),
        ("tpu-vm", "bash"),
    ],
)
def test_a_dry_run_starts_nothing_and_prints_the_job(cli, records, launcher, reader):
    text = launch(
        cli, launcher, "--dry-run", "--env", "NOTE=" + "".join(AWKWARD), "--", *prepare(AWKWARD)
    ).out
    assert not records.starts()
    subprocess.run(reader.split(), input=text, text=True, check=True)
    assert_arrived(records, AWKWARD)


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_name_that_is_not_utf8_arrives_or_is_refused(cli, records, launcher):
    words = [b"caf\xe9".decode(errors="surrogateescape")]
    rest = ["--env", f"NOTE={words[0]}", "--", *prepare(words)]
    if launcher == "kubernetes":
        assert "only UTF-8" in launch(cli, launcher, *rest, status=2).err
    else:
        launch(cli, launcher, *rest)
        assert_arrived(records, words)


@pytest.mark.parametrize(
    ("launcher", "host"), [("local", "127.0.0.1"), ("slurm", "node1"), ("kubernetes", "llm-hosts-0-0.llm")]
)
def test_each_process_learns_its_place(cli, records, launcher, host):
    launch(cli, launcher, *QUICK)
    first, second = map(records.environment, records.starts())
    assert first["LLM_COORDINATOR"] == second["LLM_COORDINATOR"]
    assert first["LLM_COORDINATOR"].rpartition(":")[0] == host
    assert [(each["LLM_PROCESS_ID"], each["LLM_PROCESSES"]) for each in (first, second)] == [
        ("0", "2"),
        ("1", "2"),
    ]


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        (["--", "train", "recipe.yaml", "--otu", "run"], "--otu"),
        (["--", "data", "prepair"], "prepair"),
        (["--", "llm", "train"], "Leave out 'llm'"),
        (["--dry-run", "--", "train", "recipe.yaml", "--otu", "run"], "--otu"),
        (["--env", "NOTE", *TRAIN], "is not set"),
        (["--env", "A B=1", *TRAIN], "NAME=VALUE"),
        (["--env", "LLM_PROCESSES=3", *TRAIN], "sets LLM_PROCESSES itself"),
        (["-o", "comment=a\nb", *TRAIN], "on one line"),
        (["-o", "time=60", "-o", "time=90", *TRAIN], "twice"),
        (["-o", "signal=TERM", *TRAIN], "--grace"),
        *[(["-o", f"time={limit}", *TRAIN], "--grace") for limit in ("6", "5:59", "0:06:00", "0-0:6")],
    ],
)
def test_mistakes_show_before_anything_is_submitted(cli, records, rest, message):
    assert message in launch(cli, "slurm", *rest, status=2).err
    assert not records.starts()


@pytest.mark.parametrize("limit", ["7", "6:01", "1:00:00", "0-1", "2-00:00:00", "0", "UNLIMITED"])
def test_longer_time_limits_are_accepted(cli, records, limit):
    assert f"#SBATCH --time={limit}\n" in launch(cli, "slurm", "--dry-run", "-o", f"time={limit}", *TRAIN).out


def test_the_version_is_asked_of_the_hosts(cli, records):
    launch(cli, "slurm", "--", "--version")
    assert records.arguments("0-0") == ["--version"]


@pytest.mark.parametrize(
    ("launcher", "program"), [("slurm", "sbatch"), ("kubernetes", "kubectl"), ("tpu-vm", "gcloud")]
)
def test_a_missing_or_refusing_scheduler_is_named(cli, tmp_path, monkeypatch, launcher, program):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert f"{program} is not on the PATH" in launch(cli, launcher, *QUICK, status=2).err
    (tmp_path / program).symlink_to("/bin/false")
    assert "says why above" in launch(cli, launcher, *QUICK, status=2).err


def test_a_missing_program_is_named_and_not_retried(cli):
    error = cli("launch", "local", "--program", "no-such-llm", *TRAIN, status=2).err
    assert "no-such-llm" in error and "Restart" not in error
