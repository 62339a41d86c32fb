"""The `run` command: start a job, load the callback into it, and monitor it until it exits."""
