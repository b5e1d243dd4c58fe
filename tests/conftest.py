"""The settings and fixtures of every tier. docs/development.md describes the tiers."""

import gc
import importlib.metadata
import os
import tempfile

# Before any import that would look for a cloud, an accelerator or the user's caches.
_cache = tempfile.TemporaryDirectory(prefix="llm-tests-")
os.environ.setdefault("LLM_TEST_CACHE", _cache.name)  # parallel workers inherit it
os.environ |= {
    "JAX_PLATFORMS": "cpu",
    "JAX_NUM_CPU_DEVICES": "4",
    "JAX_COMPILATION_CACHE_DIR": os.environ["LLM_TEST_CACHE"],
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.2",
    "TPU_SKIP_MDS_QUERY": "1",
    "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
    "TPU_LOG_DIR": "disabled",
    "NO_GCE_CHECK": "true",
    "AWS_EC2_METADATA_DISABLED": "true",
    "LLM_RETRY_SECONDS": "0.01",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    **dict.fromkeys(("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"), _cache.name),
}
# These take another third off the CPU time to compile. Later versions stop at a flag that they do not know.
if "JAX_DISABLE_MOST_OPTIMIZATIONS" in os.environ and importlib.metadata.version("jaxlib")[:5] == "0.10.":
    os.environ.setdefault(
        "XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    )
# Tracing makes many short-lived objects, and the collector would walk all that JAX caches again and again.
gc.set_threshold(50_000)

import hypothesis  # noqa: E402
import pytest  # noqa: E402

from llm.cli import main  # noqa: E402
from llm.tokenizer import load_tokenizer, training  # noqa: E402
from testing.synthetic import prepare_texts  # noqa: E402
from tests.helpers import RECIPE, Result, stories  # noqa: E402

hypothesis.settings.register_profile("llm", derandomize=True, deadline=None, database=None, max_examples=60)
hypothesis.settings.load_profile("llm")


def pytest_collection_modifyitems(config, items):
    if os.environ.get("LLM_TEST_BRIEF"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("thorough")])
        items[:] = [item for item in items if not item.get_closest_marker("thorough")]


@pytest.fixture(scope="session")
def workspace(tmp_path_factory):
    """A tokenizer, two small corpora with a recipe for them, and a paired one. Tests only read it."""
    folder = tmp_path_factory.mktemp("workspace")
    (folder / "tokenizer.model").write_bytes(training.train_sentencepiece(stories(300, 0), 451))
    tokenizer = load_tokenizer(str(folder / "tokenizer.model"))
    prepare_texts(stories(400, 1), tokenizer, folder / "big", part_bytes=3000)
    prepare_texts(stories(12, 2), tokenizer, folder / "small")
    prepare_texts(stories(400, 3), tokenizer, folder / "pairs", paired=True)
    (folder / "recipe.yaml").write_text(RECIPE)
    return folder


@pytest.fixture(scope="session")
def recipe(workspace):
    return workspace / "recipe.yaml"


@pytest.fixture(scope="session")
def trained(recipe, tmp_path_factory):
    """A finished run, for tests that read or copy it."""
    import llm

    folder = tmp_path_factory.mktemp("trained") / "run"
    llm.train(llm.load_recipe(recipe), folder)
    return folder


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, and checks its exit status."""

    def run(*arguments, status=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        result = Result(*capsys.readouterr())
        assert stop.value.code == status, result.err
        return result

    return run
