#!/usr/bin/env bash
# Builds the wheel, installs it outside the checkout, and runs the whole quick start from it.
set -euo pipefail
uv=${UV:-uv}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

"$uv" build -q --wheel --out-dir "$work"
"$uv" venv -q --python "${PYTHON:-python3}" "$work/venv"
"$uv" pip install -q --python "$work/venv" "$work"/*.whl
cd "$work"
export JAX_PLATFORMS=cpu JAX_COMPILATION_CACHE_DIR="$work/cache"
venv/bin/llm plan gpt3-175b
if [[ -n ${LLM_TEST_BRIEF:-} ]]; then
    venv/bin/llm quickstart --out demo --steps 20
    exit
fi
time venv/bin/llm quickstart --out demo
venv/bin/python - <<'END'
from pathlib import Path
from llm.quickstart import results

margins = {name: entropy - loss for name, (loss, entropy) in results(Path("demo/run")).items()}
print("Nats below the unigram entropy:", margins)
assert len(margins) == 3 and min(margins.values()) >= 1
END
