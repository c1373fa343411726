"""The one exception that the reports raise on bad input."""


class ReportError(ValueError):
    """A file or an argument cannot be used. The message names it and says why."""
