"""How many examples a costly property test tries."""

import os

from hypothesis import settings


def examples(brief, thorough):
    return settings(max_examples=brief if os.environ.get("LLM_TEST_BRIEF") else thorough)
