#!/usr/bin/env bash
# Builds the wheel, installs it with the newest dependencies allowed, and uses it outside the checkout.
#
#     tools/check_wheel.sh VENV
#
# It leaves VENV with an editable install and the `dev` extra, for the tests of those newest versions.
set -euo pipefail
uv=${UV:-uv}
checkout=$PWD
"$uv" venv -q --clear --python "${PYTHON:-python3}" "$1"
venv=$(cd "$1" && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export JAX_PLATFORMS=cpu JAX_COMPILATION_CACHE_DIR="$work/cache"

# configs/ and launch/ are inside the package in a wheel, and beside it in a checkout.
check_bundled_files() {
    "$venv/bin/llm" plan gpt3-175b
    "$venv/bin/llm" launch slurm --dry-run -- train demo/recipe.yaml --out run >job.sbatch
    grep '^#SBATCH' job.sbatch
    "$venv/bin/python" - "$1" <<'END'
import sys
from llm import storage
from llm.curation import config

config.load("massivetext", [])
for name in ("configs", "launch"):
    assert storage.bundled(name).parent.samefile(sys.argv[1]), storage.bundled(name)
END
}

# First without any extra, which would hide a missing dependency.
"$uv" build -q --wheel --out-dir "$work"
"$uv" pip install -q --upgrade --python "$venv" "$work"/*.whl
cd "$work"
"$venv/bin/python" -c 'from importlib.metadata import version; print("jax", version("jax"))'
if [[ -n ${LLM_TEST_BRIEF:-} ]]; then
    "$venv/bin/llm" quickstart --out demo --steps 20
else
    time "$venv/bin/llm" quickstart --out demo
    "$venv/bin/python" - <<'END'
from pathlib import Path
from llm.quickstart import results

margins = {name: entropy - loss for name, (loss, entropy) in results(Path("demo/run")).items()}
print("Nats below the unigram entropy:", margins)
assert len(margins) == 3 and min(margins.values()) >= 1
END
fi
check_bundled_files "$venv"/lib/python*/site-packages/llm

"$uv" pip install -q --upgrade --python "$venv" -e "${checkout}[dev]"
check_bundled_files "$checkout"
