"""Training. `train.py` starts or resumes a run, `trainer.py` has the loop, and `step.py` the step."""
