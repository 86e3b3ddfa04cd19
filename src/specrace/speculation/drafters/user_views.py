from specrace.speculation.drafters.user_drafter import DraftRequest as DraftRequest  # MOVED
from specrace.speculation.drafters.user_drafter import TargetOutput as TargetOutput  # MOVED
