from specrace.structured.output_spec import Thinking as Thinking  # MOVED
