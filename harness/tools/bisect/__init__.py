"""Find the commit where an op, a bundle or a cost went bad."""
