"""Launchers, which run a command on several hosts: on this machine, Slurm, Kubernetes or TPU VMs."""
