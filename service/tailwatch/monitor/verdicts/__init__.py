"""The monitor's analysis of rollouts and unannounced shifts. `stage.py` is its turn."""
