"""How an attempt ended, in Slurm's words. Other schedulers' states are translated to these."""

COMPLETED = "COMPLETED"
# Somebody or a limit ended it. Each with what is said of the job.
STOPPED = {
    "CANCELLED": "was cancelled",
    "TIMEOUT": "reached its time limit",
    "DEADLINE": "reached its deadline",
    "PREEMPTED": "was preempted",
}
# The scheduler puts these down to a node. `FAILED` is any exit code, and so most often the job's own fault.
HOST_FAILURES = ("NODE_FAIL", "BOOT_FAIL")
FAILURES = (*HOST_FAILURES, "FAILED", "OUT_OF_MEMORY")
FINAL_STATES = (COMPLETED, *STOPPED, *FAILURES, "REQUEUED")
