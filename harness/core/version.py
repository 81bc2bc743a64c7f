"""The version of the package. The build reads it from here."""

__version__ = "2.0.0"
