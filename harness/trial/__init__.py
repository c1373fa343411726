"""Run one sample through the reference and the kernel. `run.py` is the way in.

- `calls/` calls the user's code, for the trial itself and for the judge.
- `checks/` turns each call into findings, and `planting.py` shows that they could have failed.
- `guarantees/` and `workloads/` make the further trials that a declaration asks for.
- `triage.py` says what the findings mean for the op, and `failures.py` puts them into words.
- `ledger.py` gathers the evidence, and `obligations.py` says whether it is enough for a pass.
"""
