from specrace.structured.output_spec import Thinking as Thinking, hides_thinking_tags as hides_thinking_tags  # noqa: I001  # MOVED
