"""Grow one size at a time in dry runs, to find where an op first overflows or outgrows its grid."""
