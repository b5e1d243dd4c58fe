"""Training objectives: samples to a batch on the host, and a batch to a loss on the devices."""
