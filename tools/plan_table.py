"""Prints the table in docs/benchmarks.md: `llm plan`'s estimate of memory against the compiler's figure.

    PYTHONPATH=.venv/overlays/cuda python -m tools.plan_table [RECIPE:TARGET ...]

Needs each target's compiler, which `make test-cuda` installs there. Exits 1 if an estimate is more than 20%
off, or a step does not fit.
"""

import sys

from llm.distributed.runtime import stay_on_cpu
from llm.planning.plan import plan_for
from llm.planning.targets import parse_target

TOLERANCE = 0.2
# The estimate was fitted to the compiler's buffers for these recipes, in other layouts too.
TUNED = """gpt3-125m:h100-8 gpt3-175b:h100-1024 lamda-137b:b200-256 t5-11b:h100-256
    tools/shapes/llama-7b-long.yaml:h100-64"""
HELD_OUT = "chinchilla-70b:h100-256 gpt2-1.5b:a100-32 palm-540b:h200-1024 ul2-20b:h200-64"


def main(pairs: list[str]) -> int:
    stay_on_cpu()
    print("| Recipe | Target | Mesh | Microbatch | Remat | Estimate | Compiler | Error | Fits | Tuned on |")
    print("|---" * 10 + "|")
    failed = False
    for pair in pairs:
        recipe, _, target = pair.rpartition(":")
        plan = plan_for(recipe, (), parse_target(target), mfu=1, price=0, compiled=True)
        estimate, compiled = plan["estimated_bytes_per_device"], plan["compiled_bytes_per_device"]
        cells = [f"`{recipe}`", target, "×".join(map(str, plan["mesh"].values())), plan["microbatch_size"]]
        cells += [plan["remat"], f"{estimate / 2**30:.1f}", f"{compiled / 2**30:.1f}"]
        cells += [f"{estimate / compiled - 1:+.0%}"]
        cells += ["yes" if holds else "no" for holds in (plan["fits"], pair in TUNED.split())]
        print("|", " | ".join(map(str, cells)), "|", flush=True)
        failed |= abs(estimate / compiled - 1) > TOLERANCE or not plan["fits"]
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or HELD_OUT.split() + TUNED.split()))
