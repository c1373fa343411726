"""Ops, cases and findings: the records that the other layers exchange."""
