"""Fine-tuning on labelled files, with a head or as text-to-text, and predicting with the result."""
