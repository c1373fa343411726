"""What a call costs: counts from a dry run and the compiler, and times from a clock."""
