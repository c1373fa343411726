"""The oracle with rounding errors of the size that a correct implementation may make.

How far such runs stray from the oracle is how much this very input amplifies rounding. Each source
of error is a rule, in a file of its own with its reason. `oracle.py` applies them.
"""
