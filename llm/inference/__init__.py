"""Inference: scoring and generating text, with prefill, a KV cache, sampling and beam search."""
