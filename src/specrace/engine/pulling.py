from specrace.engine.loading import pull_model as pull_model  # MOVED
