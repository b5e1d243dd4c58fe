"""Starting from a pretrained model (`init_from`): its settings, its weights and its special tokens."""
