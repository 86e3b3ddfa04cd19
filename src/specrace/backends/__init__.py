"""The back ends, which run models. The engine and the drafters know only the contract in `base`."""
