"""Schemas and tools for the tests of structured output."""

CHAT = [{"role": "user", "content": "What is the weather in Paris?"}]
SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 12},
        "days": {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 9}, "maxItems": 3},
        "metric": {"type": "boolean"},
    },
    "required": ["city", "days", "metric"],
    "additionalProperties": False,
}
ARGUMENTS = '{"city": "Paris", "days": [1, 2], "metric": true}'


def json_format(schema=SCHEMA, **fields):
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema, **fields}}


def tool(name, **fields):
    return {"type": "function", "function": {"name": name, **fields}}


TOOLS = [tool("weather", description="Tells the weather", parameters=SCHEMA), tool("time")]
