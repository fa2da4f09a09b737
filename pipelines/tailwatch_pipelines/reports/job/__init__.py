"""One job: whether it was slow, whether the network was why, and what could not be seen."""
