"""From slow collectives to a cause, a culprit and a cost."""
