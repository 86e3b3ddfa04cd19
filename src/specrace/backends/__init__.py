"""What runs a model. The engine and the drafters know only `contract`."""
