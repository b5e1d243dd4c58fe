"""JobSets against Kubernetes's schemas, and against what JobSet's API and GKE's manuals say."""

import re
import tomllib
from pathlib import Path

import pytest

from tests.launchers.hosts import QUICK
from tests.launchers.test_arguments import prepare

ROOT = Path(__file__).parents[2]
PATCH = """\
metadata:
  labels: {kueue.x-k8s.io/queue-name: research}
podMetadata:
  annotations: {gke-gcsfuse/volumes: "true"}
pod:
  serviceAccountName: trainer
  volumes: [{name: work, persistentVolumeClaim: {claimName: work}}]
container:
  volumeMounts: [{name: work, mountPath: /workspace}]
  resources: {limits: {memory: 900Gi}}
"""


def parts(jobset):
    """The Job's spec, the pod's spec and the container."""
    (replicated,) = jobset["spec"]["replicatedJobs"]
    job = replicated["template"]["spec"]
    return job, job["template"]["spec"], job["template"]["spec"]["containers"][0]


def variables(container):
    found = {entry["name"]: entry.get("value") for entry in container["env"]}
    assert len(found) == len(container["env"])
    return found


def validate(jobset, version="1.31"):
    """kubernetes-validate has no schema for a JobSet, so it gets the Job that JobSet would make."""
    import kubernetes_validate

    job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": jobset["metadata"], "spec": parts(jobset)[0]}
    kubernetes_validate.validate(job, version, strict=True)


@pytest.mark.parametrize(
    ("options", "version"),
    [("--processes 4", "1.31"), ("--tpu v5e:2x2", "1.34"), ("--tpu v5p:4x4x8 --slices 2", "1.37")],
)
def test_the_job_fits_the_schema(create, options, version):
    validate(create(*options.split(), "--secret", "hub", patch=PATCH), version)


@pytest.mark.parametrize(
    ("patch", "word"),
    [("pod: {nodeSelecter: {a: b}}", "nodeSelecter"), ("container: {env: [{name: A, value: 1}]}", "string")],
)
def test_a_planted_mistake_fails_the_schema(create, patch, word):
    from kubernetes_validate import ValidationError

    with pytest.raises(ValidationError, match=word):
        validate(create(patch=patch))


def test_gpu_nodes(create):
    job, pod, container = parts(create("--processes", 4, "--gpus", 2, "--grace", 77))
    assert (job["completionMode"], job["completions"], job["parallelism"]) == ("Indexed", 4, 4)
    assert container["resources"] == {"limits": {"nvidia.com/gpu": 2}}
    assert (container["image"], container["command"]) == ("llm:1", ["llm"])
    assert pod["terminationGracePeriodSeconds"] == 77
    assert variables(container)["LLM_ACCELERATORS"] == "gpu:2"


@pytest.mark.parametrize(
    ("options", "patch", "given"),
    [
        ("--gpus 0", None, None),
        ("", "container: {resources: {limits: {nvidia.com/gpu: '4'}}}", "gpu:4"),
        ("--env LLM_ACCELERATORS=gpu", None, "gpu"),
    ],
)
def test_a_pod_is_told_of_the_gpus_that_it_really_asks_for(create, options, patch, given):
    assert variables(parts(create(*options.split(), patch=patch))[2]).get("LLM_ACCELERATORS") == given


@pytest.mark.parametrize(
    ("options", "label", "hosts", "chips"),
    [
        ("v4:2x4x4", "tpu-v4-podslice", 8, 4),
        ("v5e:1x1", "tpu-v5-lite-podslice", 1, 1),
        ("v5e:2x4 --processes 1", "tpu-v5-lite-podslice", 1, 8),
        ("v5e:4x4", "tpu-v5-lite-podslice", 4, 4),
        ("v5p:2x2x1", "tpu-v5p-slice", 1, 4),
        ("v6e:16x16", "tpu-v6e-slice", 64, 4),
    ],
)
def test_a_slice_has_a_pod_on_each_host(create, options, label, hosts, chips):
    job, pod, container = parts(create("--tpu", *options.split()))
    assert job["completions"] == job["parallelism"] == hosts
    assert container["resources"] == {"limits": {"google.com/tpu": chips}}
    assert {"LLM_COORDINATOR": "auto", "LLM_ACCELERATORS": "tpu"}.items() <= variables(container).items()
    assert pod["nodeSelector"] == {
        "cloud.google.com/gke-tpu-accelerator": label,
        "cloud.google.com/gke-tpu-topology": options.split()[0].partition(":")[2],
    }


def test_several_slices_are_jobs_with_a_node_pool_each(create):
    jobset = create("--tpu", "v5e:4x4", "--slices", 3)
    job, pod, _ = parts(jobset)
    assert (jobset["spec"]["replicatedJobs"][0]["replicas"], job["completions"], job["backoffLimit"]) == (
        3,
        4,
        0,
    )
    assert jobset["metadata"]["annotations"] == {
        "alpha.jobset.sigs.k8s.io/exclusive-topology": "cloud.google.com/gke-nodepool"
    }
    assert (pod["hostNetwork"], pod["dnsPolicy"]) == (True, "ClusterFirstWithHostNet")


def action(jobset, code, condition):
    """Follows a failed pod through the Job's rules and then the JobSet's, in the controllers' wording."""
    reason, message = "BackoffLimitExceeded", "Job has reached the specified backoff limit"
    job, _, container = parts(jobset)
    for n, rule in enumerate(job["podFailurePolicy"]["rules"]):
        codes = rule.get("onExitCodes", {})
        if condition in [each["type"] for each in rule.get("onPodConditions", [])]:
            event = f"Pod ns/llm has condition {condition}"
        elif code in codes.get("values", []) and codes["containerName"] == container["name"]:
            event = f"Container llm for pod ns/llm failed with exit code {code}"
        else:
            continue
        reason, message = "PodFailurePolicy", f"{event} matching {rule['action']} rule at index {n}"
        break
    for rule in jobset["spec"]["failurePolicy"]["rules"]:
        patterns = rule["onJobFailureMessagePatterns"]
        if reason in rule["onJobFailureReasons"] and any(re.search(each, message) for each in patterns):
            return rule["action"]
    return "RestartJobSet"


def test_mistakes_and_divergence_stop_preemptions_are_free_and_faults_count(create):
    jobset = create("--restarts", 5, command=QUICK)
    assert jobset["spec"]["failurePolicy"]["maxRestarts"] == 5
    assert {action(jobset, code, None) for code in (1, 2)} == {"FailJobSet"}
    assert {action(jobset, code, None) for code in (69, 137, 139)} == {"RestartJobSet"}
    free = {action(jobset, 75, None), action(jobset, 137, "DisruptionTarget")}
    assert free == {"RestartJobSetAndIgnoreMaxRestarts"}


def test_a_patch_adds_to_what_is_there(create):
    jobset = create("--name", "big-run", patch=PATCH)
    job, pod, container = parts(jobset)
    assert jobset["metadata"] == {"name": "big-run", "labels": {"kueue.x-k8s.io/queue-name": "research"}}
    assert job["template"]["metadata"] == {"annotations": {"gke-gcsfuse/volumes": "true"}}
    assert [volume["name"] for volume in pod["volumes"]] == ["shared-memory", "work"]
    assert container["resources"]["limits"] == {"nvidia.com/gpu": 8, "memory": "900Gi"}
    assert container["env"][0]["value"].startswith("big-run-hosts-0-0.big-run:")


def test_words_that_kubectl_would_read_as_other_types_are_quoted(cli):
    words = ["1e6", "n", "Y", "0o17", "on", "2026-01-01"]
    text = cli("launch", "kubernetes", "--dry-run", "--", *prepare(words)).out
    assert all(re.search(f"- ['\"]{word}['\"]\n", text) for word in words)


@pytest.mark.parametrize(
    ("options", "patch", "message"),
    [
        ("--tpu v5p-128", None, "chip and topology"),
        ("--tpu v5p:4x4", None, "chip and topology"),
        ("--tpu v5e:4x4 --processes 3", None, "3 hosts"),
        ("--tpu v5e:2x2 --slices 2", None, "several hosts"),
        ("--tpu v5e:4x4 --gpus 8", None, "only one of"),
        ("--slices 2", None, "needs --tpu"),
        ("--name My_Run", None, "lower-case"),
        (f"--name {'a' * 48}", None, "up to 47"),
        ("", "spec: {}", "podMetadata"),
        ("", "", "podMetadata"),
        ("", "pod: [", "not valid YAML"),
        ("", "pod:\n  volumes: []\n  volumes: []", "line 3 gives volumes a second time"),
        ("", "pod: {volumes: {name: work}}", "must be a list"),
        ("", "container: {volumeMounts: [{name: work, mountPath: /work}]}", "Add it to pod.volumes"),
        ("", "container: {volumeMounts: [work]}", "name and mountPath"),
        ("", "container: {args: [x]}", "after --"),
    ],
)
def test_mistakes_are_named(create, options, patch, message):
    assert message in create(*options.split(), patch=patch, status=2)


def test_the_dockerfile_names_files_and_extras_that_exist():
    text = (ROOT / "launch/Dockerfile").read_text()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    copied = {name for line in re.findall(r"^COPY (.*) \S+$", text, re.M) for name in line.split()}
    assert {"llm", "configs", "launch", "pyproject.toml", project["readme"]} <= copied
    assert all((ROOT / name).exists() for name in copied)
    extras = re.findall(r"/source\[(.*)\]", text)[0].replace("${ACCELERATOR}", "cuda,tpu").split(",")
    assert set(extras) <= project["optional-dependencies"].keys()


def test_the_image_finds_the_driver_on_gke_and_has_the_rdma_libraries():
    text = (ROOT / "launch/Dockerfile").read_text()
    assert re.search(r"^ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64$", text, re.M)
    assert {"libibverbs1", "ibverbs-providers"} <= set(re.findall(r"apt-get install (.*)", text)[0].split())
