"""What all engines share: the records of a launch, memory, bounds, races and rounding sites.

Nothing here knows the code that an engine runs.
"""
