"""The OpenAI-compatible server. `app` has the routes, and `worker` the thread that drives the engine."""
