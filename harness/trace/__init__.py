"""Judge the real calls of a user's own run, and stop it at the first wrong one."""
