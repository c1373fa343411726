"""What becomes of a finding: it is told apart from earlier ones, shrunk and stored."""
