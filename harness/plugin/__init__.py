"""The pytest plugin. Loaded in every project, so nothing slow is imported until it is needed."""

pytest_plugins = [f"{__name__}.{name}" for name in ("collect", "emulate", "benchmark", "fixture")]
