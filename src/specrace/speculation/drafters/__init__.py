"""Draft sources. `source` has their contract, `registry` their names, and `tree_drafter` runs them."""
