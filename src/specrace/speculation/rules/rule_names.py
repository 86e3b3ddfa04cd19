from specrace.speculation.rules.verifier import verifier_for as verifier_for  # MOVED
