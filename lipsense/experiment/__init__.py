"""Train, certify, attack and report: the code behind the scripts in `experiments/`."""
