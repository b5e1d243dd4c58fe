"""Training a pretrained model on labelled files, and labelling files with it."""
