"""One set of Transformer blocks. Config fields name mechanisms, never model families.

Read `transformer`, `stack`, `block`, `attention` and `mlp`, in that order.
"""
