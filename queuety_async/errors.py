"""Every exception that the package raises."""


class QueuetyError(Exception):
    """The base of the errors that this package raises."""


class ConfigurationError(QueuetyError):
    """The app, its database or its schema is not set up for what was asked."""
