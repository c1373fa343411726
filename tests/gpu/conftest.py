collect_ignore = ["cases"]  # Many of those ops must fail, so the tests here run them.
