"""`--ray`: run the jobs of `check` and `bench` on a Ray cluster. Ray is imported only here."""
