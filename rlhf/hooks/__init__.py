"""This package holds what a user can plug in: callbacks, connectors and reducers."""
