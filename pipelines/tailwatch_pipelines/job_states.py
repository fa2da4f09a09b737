"""How an attempt ended, in Slurm's words. Other schedulers' states are translated to these."""

COMPLETED = "COMPLETED"
# Somebody or a limit ended it. Each with what is said of the job.
STOPPED = {
    "CANCELLED": "was cancelled",
    "TIMEOUT": "reached its time limit",
    "DEADLINE": "reached its deadline",
    "PREEMPTED": "was preempted",
}
HOST_FAILURES = ("NODE_FAIL", "BOOT_FAIL")
FAILURES = (*HOST_FAILURES, "FAILED", "OUT_OF_MEMORY")
FINAL_STATES = (COMPLETED, *STOPPED, *FAILURES, "REQUEUED")
