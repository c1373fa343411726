"""Search many cases for one that fails, shrink it, and sum up the results.

`scheduler` starts the `jobs/` of each op and dtype. A job runs a `search`, which is a sequence of
`phases/`. A phase gets its trials from `cases/`, and passes what they find to `failures/`. The
search returns `results`, which `wording`, `junit` and `records` render.
"""
