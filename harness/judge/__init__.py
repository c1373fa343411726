"""Decide whether a kernel's outputs are right. `judgement.py` is the way in.

The judge calls no user's code itself. A trial hands it the callables of `runs.py`.

- `oracle/` runs torch code in float64, for the reference and for a kernel's wrapper.
- `logic/` asks the first question: with no rounding, does the kernel compute the same thing?
- `precision/` asks the second: are the kernel's roundings of the ordinary sort?
- `noise/` says how far rounding may move each element, from noisy runs of the reference.
- `bias/` finds errors that do not average out, where there is no exact run.
- `diagnosis/` puts a failure into words and traces it to a source line.

"Exact" here always means the kernel's run in float64. The reference's run in float64 is the
oracle, and an operation that does not round is lossless.
"""
