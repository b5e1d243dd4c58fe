"""What a process sets up before its first device: a GPU's memory, and a compile cache that cannot hang."""

import os
import subprocess
import sys

import pytest
from jaxlib import xla_client

from llm.distributed import gpus
from testing.hosts import Hosts
from tests.helpers import thorough
from tests.test_stored import STORED

SPELLINGS = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"
# JAX's CUDA plugin reads its options when plugins are discovered. This stops the process there.
AT_THE_FIRST_DEVICE = """
import os, sys
from jax._src import xla_bridge
from jaxlib import xla_client
def report():
    print("fraction", xla_client.generate_pjrt_gpu_plugin_options().get("memory_fraction"), file=sys.stderr)
    sys.stderr.flush()
    os._exit(0)
xla_bridge.discover_pjrt_plugins = report
"""
AS_ON_GPUS = """
import jax
from llm.distributed import hosts, runtime
runtime._COMPILE_TOGETHER, hosts.VISIBLE_SECONDS = ("cpu",), 0.3
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
hosts.start()

def caches(folder, on_all_hosts):
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_enable_compilation_cache", True)
    runtime.compilation_cache.reset_cache()
    runtime.configure(on_all_hosts)
    jax.jit(lambda: 1)()
    print("cached" if any(folder.glob("*-cache")) else "not", file=sys.stderr)
"""


@pytest.fixture(autouse=True)
def no_fraction(monkeypatch):
    for name in SPELLINGS:
        monkeypatch.setenv(name, "")


@pytest.mark.parametrize("spelling", [None, *SPELLINGS])
def test_jax_takes_nine_tenths_of_a_gpu_unless_told(monkeypatch, spelling):
    if spelling:
        monkeypatch.setenv(spelling, "0.5")
    gpus.set_memory_fraction()
    assert xla_client.generate_pjrt_gpu_plugin_options()["memory_fraction"] == (0.5 if spelling else 0.9)


@pytest.mark.parametrize(
    "program",
    [
        "import llm; llm.train(llm.load_recipe(recipe), out)",
        thorough("from llm.cli import main; main(['train', recipe, '--out', out])"),
        thorough("import llm; llm.train(llm.load_recipe(recipe, [f'init_from={model}']), out)"),
        thorough("import llm; llm.load_model(model)"),
        thorough(
            "from llm.cli import main\n"
            "main(['finetune', model, '--task', 'classify', '--train', labelled, '--out', out])"
        ),
    ],
)
def test_the_fraction_is_set_before_the_first_device(recipe, trained, tmp_path, program):
    program = f"{AT_THE_FIRST_DEVICE}\nrecipe, out, model, labelled = sys.argv[1:]\n{program}"
    command = [sys.executable, "-c", program, recipe, tmp_path / "run", trained, STORED / "labelled.csv"]
    assert "fraction 0.9" in subprocess.run(command, capture_output=True, text=True, env=os.environ).stderr


@pytest.mark.thorough
def test_also_on_several_hosts(recipe, tmp_path):
    before = dict.fromkeys(range(2), AT_THE_FIRST_DEVICE)
    with Hosts(["train", recipe, "--out", tmp_path], before=before) as hosts:
        hosts.statuses()
        assert all("fraction 0.9" in hosts.log(n) for n in range(2))


def test_gpu_hosts_keep_only_a_cache_that_all_of_them_see(tmp_path):
    program = f"""
import pathlib, sys
{AS_ON_GPUS}
root = pathlib.Path({str(tmp_path)!r})
if hosts.is_process_0():
    caches(root / "alone", False)
caches(root / f"local-{{hosts.index()}}", True)
caches(root / "shared", True)
sys.exit()
"""
    with Hosts([], before=dict.fromkeys(range(2), program)) as hosts:
        assert hosts.statuses() == [0, 0]
        said = [line for line in hosts.log(0).splitlines() if line in ("cached", "not")]
        assert said == ["not", "not", "cached"]
    assert not list(tmp_path.glob("*/shared-*"))
