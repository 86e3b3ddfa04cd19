"""The engine. `api` is what users call, `core` drives the steps, `scheduler` picks each batch and `step` runs it."""
