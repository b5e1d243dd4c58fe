"""Evaluation: zero- and few-shot tasks, metrics, and the adapter for lm-evaluation-harness."""
