"""The way of a request from a client to an engine and back. `lifecycle` has the outline."""
