"""The whole command."""

import datetime
import json
import os
import signal
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from llm import lock
from llm.curation import job
from llm.curation.executors import Executor
from llm.errors import Fault, Mismatch, UserError, install_hint
from tests.curation.helpers import NO_FILTERS, contents, curate, distinct, near_copy, read, text, write
from tests.curation.test_rules import CHINESE, GERMAN
from tests.helpers import thorough
from tests.launchers.hosts import until

ENGLISH = (
    "In the morning the teacher walked down to the river, because she wanted to meet an old friend there. He "
    "had written that his boat was finished at last, and asked for help with its first trip. Around noon a "
    "wind came up, but both of them stayed calm and reached the far bank before nightfall."
)
UNFILTERED = [part for override in NO_FILTERS for part in ("--set", override)]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def page(tmp_path):
    return write(tmp_path / "page.jsonl", [ENGLISH])


@pytest.fixture
def copies(tmp_path):
    """Thirty texts, then an exact and a near copy of each."""
    originals = [distinct(150, n) for n in range(30)]
    texts = originals * 2 + [near_copy(each, 0.98, n) for n, each in enumerate(originals)]
    return write(tmp_path / "copies.jsonl", [{"id": n, "text": " ".join(t)} for n, t in enumerate(texts)])


def test_every_record_is_accounted_for_and_kept_feeds_prepare(cli, tmp_path, out):
    texts = [ENGLISH, "", GERMAN, "<script>alert(1)</script> This is far too short.", ENGLISH, None, " \n"]
    source = write(
        tmp_path / "in.jsonl", [{"id": n, "Text": each, "rule": [n]} for n, each in enumerate(texts)]
    )
    source.write_text(source.read_text() + "{broken\n")
    result = cli("data", "curate", source, "--out", out, status=2)
    assert "in.jsonl:8" in result.err and "--skip-bad" in result.err and not (out / "kept").exists()

    result = cli("data", "curate", source, "--recipe", "massivetext", "--out", out, "--skip-bad")
    report = json.loads((out / "report.json").read_text())
    removed = {rule: count for rule, count in report["removed"].items() if count}
    assert (report["documents"], report["kept"], report["skipped"]) == (7, 1, 1)
    assert removed == {"empty": 3, "language": 1, "too_few_words": 1, "exact_duplicate": 1}
    (kept,), gone = read(out / "kept"), read(out / "removed")
    assert kept == {"text": ENGLISH, "id": kept["id"], "rule": [kept["id"]]}
    assert [each["id"] for each in gone] == [n for n in range(7) if n != kept["id"]]
    assert {"rule": "language", "text": GERMAN, "id": 2, "_rule": [2]} in gone
    assert report["samples"]["too_few_words"] == [texts[3]]
    assert "&lt;script" in (html := (out / "report.html").read_text()) and "<script" not in html
    assert ["language", "1", "3", "42.9%"] in map(str.split, result.out.splitlines())
    assert "test_overlap was not run" in result.err and "Skipped 1 record" in result.err
    assert not (out / "work").exists()
    assert cli("data", "curate", source, "--out", out, "--skip-bad", "--json").json == report
    prepared = cli("data", "prepare", out / "kept", "--tokenizer", "bytes", "--out", tmp_path / "c", "--json")
    assert prepared.json["documents"] == 1


def test_fields_that_json_lacks_and_nested_text(cli, tmp_path, out):
    row = {
        "page": {"body": ENGLISH, "at": datetime.date(2019, 7, 1)},
        "text": "title",
        "raw": b"\x00\x01\x02",
    }
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "in.parquet")
    cli("data", "curate", tmp_path / "in.parquet", "--text-field", "page.body", "--out", out)
    assert read(out / "kept") == [
        {"text": ENGLISH, "page": {"at": "2019-07-01"}, "_text": "title", "raw": "AAEC"}
    ]


def test_the_seed_and_not_the_tasks_decides_who_stays(copies, tmp_path):
    def kept(name, *overrides, **options):
        report = curate(copies, tmp_path / name, *NO_FILTERS, *overrides, **options)
        assert (report["removed"]["exact_duplicate"], report["removed"]["near_duplicate"]) == (30, 30)
        return [each["id"] for each in read(tmp_path / name / "kept")]

    first = kept("one", part_bytes=32768)
    assert first == sorted(first) and sorted(n % 30 for n in first) == list(range(30))
    assert {n // 30 for n in first} == {0, 1, 2}
    kept("many", part_bytes=32768, executor=Executor(tasks=3, workers=1))
    assert contents(tmp_path / "one") == contents(tmp_path / "many")
    assert first == kept("whole") != kept("other", "seed=1")


def test_duplicates_that_are_short_or_have_no_spaces(tmp_path, out):
    long = CHINESE + "".join(map(chr, range(0x4E00, 0x5000)))
    texts = ["Good morning!", "good  morning", "Good evening!", "?", "!", long, long + "完。", CHINESE[::-1]]
    curate(write(tmp_path / "in.jsonl", texts), out, *NO_FILTERS)
    short, chinese = read(out / "removed")
    assert short["text"] in texts[:2] and chinese["text"].startswith(long)
    assert short["rule"] == chinese["rule"] == "near_duplicate"


def test_another_corpus_always_wins(copies, tmp_path, out):
    other = write(tmp_path / "other.jsonl", [{"body": text(151, n), "id": n} for n in range(10)])
    report = curate(copies, out, *NO_FILTERS, against=f"{other}#body", part_bytes=32768)
    found = [each["id"] for each in read(out / "removed") if each["rule"] == "in_other_corpus"]
    assert found == [n for n in range(90) if n % 30 < 10] and report["kept"] == 20


def test_massivetext_drops_pages_with_over_four_fifths_of_an_example(cli, tmp_path, out):
    first, second = distinct(112, 1), distinct(20, 2)
    tests = write(tmp_path / "test.jsonl", [{"goal": " ".join(first), "answer": " ".join(second)}])
    (tmp_path / "test.txt").write_text(f"{text(30, 3)}\n{text(30, 4)}\n")
    inside = [first[:92], first[:93], second, distinct(30, 4)]
    pages = [
        f"{text(99, 10 + n)} {' '.join(each).upper()} {text(99, 20 + n)}" for n, each in enumerate(inside)
    ]
    command = ["data", "curate", write(tmp_path / "in.jsonl", pages), "--out", out, *UNFILTERED]
    assert (
        "['goal', 'answer']; pick one with " + f"{tests}#FIELD"
        in cli(*command, "--test-set", tests, status=2).err
    )
    cli(*command, "--test-set", f"{tests}#goal,answer", "--test-set", tmp_path / "test.txt")
    assert read(out / "removed") == [{"rule": "test_overlap", "text": each} for each in pages[1:]]


def test_gpt3_cuts_out_what_is_in_up_to_ten_documents(tmp_path, out):
    rare, common = text(13, 1), text(13, 2)
    tests = write(tmp_path / "test.jsonl", [rare, common, text(40, 3), "too short"])
    pages = [f"{text(99, 10 + n)} {rare if n < 10 else common} {text(99, 50 + n)}" for n in range(21)]
    texts = [*pages, pages[0], text(40, 3), f"{text(12, 3)} {text(99, 4)}"]
    source = write(tmp_path / "in.jsonl", [{"content": each} for each in texts])
    report = curate(source, out, "classifier=off", recipe="gpt3", test_sets=tests, part_bytes=16384)
    kept = read(out / "kept")
    pieces = [{"text": piece, "piece": n} for p in pages[:10] for n, piece in ((1, p[:493]), (2, p[-493:]))]
    assert sorted(map(str, kept)) == sorted(
        map(str, pieces + [{"text": p} for p in [*pages[10:], texts[-1]]])
    )
    assert [each["rule"] for each in read(out / "removed")] == ["exact_duplicate", "contaminated"]
    assert (report["kept"], report["kept_records"], report["cut"]["documents"]) == (22, 32, 10)
    assert report["test_sets"][str(tests)] == {"examples": 4, "short": 1}


def test_a_short_example_is_matched_whole_from_8_words(cli, tmp_path):
    examples = [text(count, count) for count in (7, 8, 12)]
    (tests := tmp_path / "questions.txt").write_text("\n".join(examples))
    inside = [*examples, text(11, 12)]
    pages = [f"{text(99, 20 + n)} {each.title()}? {text(99, 30 + n)}" for n, each in enumerate(inside)]
    command = "data", "curate", write(tmp_path / "in.jsonl", pages), "--test-set", tests, *UNFILTERED
    said = cli(*command, "--out", tmp_path / "a").err
    assert f"1 of the 3 examples in {tests} have fewer than 8 words" in said
    assert [each["text"] for each in read(tmp_path / "a/removed")] == pages[1:3]
    curate(tmp_path / "in.jsonl", tmp_path / "b", "classifier=off", recipe="gpt3", test_sets=tests)
    pieces = [piece for page in pages[1:3] for piece in (page[:493], page[-493:])]
    assert [each["text"] for each in read(tmp_path / "b/kept")] == [pages[0], *pieces, pages[3]]


def test_gpt3_keeps_what_is_like_the_good_corpus(tmp_path):
    good = write(tmp_path / "good.jsonl", [f"{text(5, n)} alas alas" for n in range(300)])
    texts = [f"{text(5, 1000 + n)} {'alas alas' if n % 10 == 0 else 'click here'}" for n in range(400)]
    source = write(tmp_path / "in.jsonl", texts)
    for tasks in (1, 3):
        options = {"good": good, "part_bytes": 16384, "executor": Executor(tasks=tasks, workers=1)}
        report = curate(source, tmp_path / str(tasks), "classifier.sample=200", recipe="gpt3", **options)
    assert contents(tmp_path / "1") == contents(tmp_path / "3")
    assert report["classifier"]["good"] == report["classifier"]["raw"] == 200
    alike = sum("alas" in each["text"] for each in read(tmp_path / "1/kept"))
    assert alike >= 8 and report["kept"] - alike <= 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--recipe", "gpt3"], "--good"),
        (["--good", "x"], "--set classifier=on"),
        (["--test-set", "x", "--set", "test_overlap=off"], "No stage that is on would use --test-set"),
        (["--language", "en,german"], "Did you mean 'de'"),
        (["-o", "time=5"], "--executor slurm"),
        (["--executor", "slurm", "-o", "array=1"], "cannot be set"),
        (["--out", "gs://bucket/out"], "a URL cannot be used here"),
    ],
)
def test_mistakes_are_refused_before_anything_is_made(cli, page, out, arguments, message):
    assert message in cli("data", "curate", page, "--out", out, *arguments, status=2).err and not out.exists()


def test_a_test_set_s_folder_gives_the_split_that_is_named(cli, tmp_path, out):
    (tests := tmp_path / "tests").mkdir()
    for n, split in enumerate(("train", "test")):
        write(tests / f"{split}.jsonl", [text(20, n)])
    source = write(tmp_path / "in.jsonl", [text(20, 0), text(20, 1)])
    command = "data", "curate", source, *UNFILTERED, "--test-set"
    assert "@test" in cli(*command, tests, "--out", out, status=2).err
    assert "would be part of" in cli(*command, f"jsonl:{tests}@test", "--out", tests / "out", status=2).err
    cli(*command, f"{tests}@test", "--out", out)
    assert read(out / "kept") == [{"text": text(20, 0)}]


def test_slurm_s_files_do_not_keep_the_inputs_names(cli, page, out, tmp_path, monkeypatch):
    """A name may be a signed URL."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/sbatch").write_text("#!/bin/sh\nexit 1\n")
    (tmp_path / "bin/sbatch").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    said = cli("data", "curate", page, "--out", out, "--executor", "slurm", status=2).err
    assert "sbatch refused" in said
    assert not [path for path in out.rglob("*") if path.is_file() and bytes(page) in path.read_bytes()]


def test_without_the_extra(cli, page, out, monkeypatch):
    monkeypatch.setitem(sys.modules, "datatrove", None)
    assert install_hint("curate") in cli("data", "curate", page, "--out", out, status=2).err


def test_folders_that_are_refused(cli, page, tmp_path, out):
    def refusal(*arguments, source=page, to=out):
        return cli("data", "curate", source, "--out", to, *arguments, status=2).err

    assert "is not an output of `llm data curate`" in refusal(to=tmp_path)
    assert "is not an output of `llm data curate`" in refusal(source=__file__, to=page)
    for source in (tmp_path, f"{tmp_path}/**/*.jsonl*", f"{tmp_path}/*"):
        assert "part of the input" in refusal(source=source)
    cli("data", "curate", f"{tmp_path}/*.jsonl", "--out", out)
    before = contents(out)
    assert "other settings (seed)" in refusal("--seed", 1)
    assert "other settings (exact_duplicates)" in refusal("--set", "exact_duplicates=off")
    assert "--test-set" in refusal("--test-set", page)
    with lock.holding(out, ""):
        assert "Another process" in refusal()
    write(page, [GERMAN])
    assert "other inputs" in refusal() and contents(out) == before


def test_a_mended_input_starts_afresh(copies, out):
    whole = copies.read_text()
    copies.write_text(whole + "{broken\n")
    with pytest.raises(UserError, match=r"copies\.jsonl:91"):
        curate(copies, out, *NO_FILTERS, part_bytes=32768)
    copies.write_text("".join(whole.splitlines(True)[:30]))
    assert curate(copies, out, *NO_FILTERS, part_bytes=32768)["kept"] == 30


@pytest.mark.parametrize(
    "stop", ["judge/input-000000-000002.json", thorough("settle.done"), "write/input-000000-000001.json"]
)
def test_a_stopped_job_resumes_and_repeats_no_part(copies, tmp_path, out, monkeypatch, stop):
    saved, save = [], job.CurationJob.save

    def failing(job, name, value):
        if name == stop and "failed" not in saved:
            saved.append("failed")
            raise Fault("The disk is gone.")
        saved.append(name)
        save(job, name, value)

    curate(copies, tmp_path / "unbroken", *NO_FILTERS, part_bytes=32768)
    monkeypatch.setattr(job.CurationJob, "save", failing)
    with pytest.raises(Fault, match="The disk is gone"):
        curate(copies, out, *NO_FILTERS, part_bytes=32768)
    assert not contents(out)
    with pytest.raises(UserError, match="other settings"):
        curate(copies, out)
    curate(copies, out, *NO_FILTERS, part_bytes=32768, executor=Executor(tasks=3, workers=1))
    parts = [name for name in saved if name.endswith(".json")]
    assert len(parts) == len(set(parts)) and contents(out) == contents(tmp_path / "unbroken")


def test_a_stop_while_the_results_are_moved(page, out, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(
            "llm.curation.curate.publish", lambda out: (out / "work/removed").replace(out / "removed")
        )
        curate(page, out)
    assert curate(page, out)["kept"] == len(read(out / "kept")) == 1


def test_a_lost_document_is_noticed(copies, out, monkeypatch):
    mark_done = job.CurationJob.mark_done

    def losing(job, phase, part_id, part, **results):
        if phase == "write":
            results["counts"]["kept"] -= 1
        mark_done(job, phase, part_id, part, **results)

    monkeypatch.setattr(job.CurationJob, "mark_done", losing)
    with pytest.raises(Mismatch, match="90 documents were read, and 89 written"):
        curate(copies, out, *NO_FILTERS)


@pytest.mark.processes
def test_a_worker_s_error_is_raised_and_the_parts_that_workers_finished_are_kept(copies, tmp_path, out):
    """`tests/prepare` kills and orphans the workers of the same pool."""
    copies.write_text(copies.read_text() + "{broken\n")
    with pytest.raises(UserError, match=r"copies\.jsonl:91"):
        curate(copies, out, *NO_FILTERS, part_bytes=16384, executor=Executor(workers=2))
    assert list(out.glob("work/judge/*.json")) and not contents(out)
    for folder in (out, tmp_path / "unbroken"):
        curate(copies, folder, *NO_FILTERS, part_bytes=16384, skip_bad=True)
    assert contents(out) == contents(tmp_path / "unbroken")


def session(leader):
    """The living processes in it, each with its command."""
    listed = subprocess.run(
        ["ps", "-o", "pid=,stat=,args=", "-ww", "-s", str(leader)], capture_output=True, text=True
    )
    rows = (line.split(maxsplit=2) for line in listed.stdout.splitlines())
    return {int(pid): command for pid, state, command in rows if state[0] != "Z"}


@pytest.mark.processes
@pytest.mark.thorough
def test_workers_that_fail_or_are_killed_or_orphaned(tmp_path, out):
    (tmp_path / "in").mkdir()
    padding = "x" * (5 << 20)  # makes each file a part
    for n in range(4):
        records = [{"text": text(300, 80 * n + k)} for k in range(100)]
        write(tmp_path / f"in/{n}.jsonl", [*records, {"text": "", "padding": padding}])
    (tmp_path / "in/4.jsonl").write_text('{"text": "a"}\n{broken\n')
    command = [sys.executable, "-m", "llm", "data", "curate", tmp_path / "in", "--out", out, "--workers", "2"]
    command += ["--set", "language=off", "--set", "quality=off"]

    failed = subprocess.run(command, capture_output=True, text=True)
    assert failed.returncode == 2 and "Traceback" not in failed.stderr and "4.jsonl:2" in failed.stderr
    assert "INFO" not in failed.stderr
    (tmp_path / "in/4.jsonl").unlink()

    def workers(process):
        return [pid for pid, line in session(process.pid).items() if "spawn_main" in line]

    for victim in ("worker", "command"):
        process = subprocess.Popen(command, start_new_session=True, stderr=subprocess.PIPE, text=True)
        until(lambda: len(workers(process)) == 2)  # noqa: B023
        if victim == "command":  # a worker is killed as it starts, which a pool would not notice
            until(lambda: list(out.glob("work/judge/*.json")))
        os.kill(process.pid if victim == "command" else workers(process)[0], signal.SIGKILL)
        _, said = process.communicate(timeout=60)
        assert victim == "command" or (process.returncode == 69 and "A worker was killed" in said), said
        until(lambda: not session(process.pid))  # noqa: B023
        assert not contents(out)
    subprocess.run(command, check=True)
    assert curate(tmp_path / "in", tmp_path / "unbroken", "language=off", "quality=off")["kept"] == 340
    assert contents(out) == contents(tmp_path / "unbroken")
