"""The service: API, relay, configuration, state, admin routes and the command line."""
