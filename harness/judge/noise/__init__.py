"""The noise allowance: the oracle, with rounding errors that a right kernel may make.

How far such runs stray from the oracle is how much this very input amplifies rounding. `oracle.py`
applies the `rules/`, and `check.py` holds a result to the allowance.
"""
