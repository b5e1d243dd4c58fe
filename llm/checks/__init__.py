"""`llm check`: tests that users run on their own recipe, devices and storage before a long run."""
