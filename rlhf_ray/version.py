"""The version of this package. CHANGELOG.md says what each has changed."""

__version__ = "0.7.0"
