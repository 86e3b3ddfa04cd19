"""`specrace analyze` measures how well a draft model suits a target, and predicts the speed-up of fixed trees."""
