from specrace.speculation.planner.costs import CallCosts as CallCosts  # MOVED
