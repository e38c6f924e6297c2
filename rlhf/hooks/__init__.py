"""What a user can plug in: callbacks, connectors and reducers."""
