from specrace.speculation.trees.optimal import ANALYSIS_FORMAT as ANALYSIS_FORMAT  # MOVED
from specrace.speculation.trees.optimal import Acceptance as Acceptance  # MOVED
