"""The HTTP server of `zoo serve`: a supervisor process, and worker processes that share its socket."""
