from specrace.speculation.rules.verifier import Race as Race  # MOVED
