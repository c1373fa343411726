"""One sample through the reference and the kernel: the calls, the checks and the triage."""
