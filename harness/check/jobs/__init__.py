"""The worker jobs that check one op in one dtype, and how their results become one."""
