"""How often a model makes the right tool call, and then gives the right answer from the result.

Each task is one greedy tool round with three functions on offer. The second turn always gets the right call and its
result, so that the two scores are independent. An answer is right if it contains the expected fact, makes no further
call and has no markup. A last group of questions needs no function, and is right if it is answered without one.

    python benchmarks/tool_use.py [--model MODEL] [--show]
"""

import argparse
import json
import re
from typing import Any, NamedTuple

from specrace import Completion, Engine, SamplingParams

# Each function has a description and the types of its parameters.
FUNCTIONS = {
    "add": ("Add two numbers.", {"a": "integer", "b": "integer"}),
    "multiply": ("Multiply two numbers.", {"a": "integer", "b": "integer"}),
    "get_weather": ("Get the current weather in a city.", {"city": "string"}),
    "get_time": ("Get the current time.", {}),
    "get_stock_price": ("Get the latest price of a stock.", {"ticker": "string"}),
    "track_order": ("Get the status of an order.", {"order_id": "string"}),
    "find_phone_number": ("Look up a contact's phone number.", {"name": "string"}),
    "convert_currency": ("Convert an amount of money.", {"amount": "number", "source": "string", "target": "string"}),
    "count_stock": ("Count the units of a product in the warehouse.", {"product": "string"}),
    "book_table": ("Book a table at the restaurant.", {"guests": "integer", "time": "string"}),
}


class Task(NamedTuple):
    question: str
    function: str
    arguments: dict[str, Any]
    result: str
    fact: str  # The answer must match this regular expression.


TASKS = [
    Task("What is 1234 plus 4321?", "add", {"a": 1234, "b": 4321}, "5555", "5,?555"),
    Task("Add 908 and 77 for me.", "add", {"a": 908, "b": 77}, '{"sum": 985}', "985"),
    Task("What is 317 times 29?", "multiply", {"a": 317, "b": 29}, "9193", "9,?193"),
    Task("Multiply 84 by 652.", "multiply", {"a": 84, "b": 652}, '{"product": 54768}', "54,?768"),
    Task("What is the weather in Oslo?", "get_weather", {"city": "Oslo"}, "Light snow, -3 C", "snow"),
    Task("How warm is it in Lima now?", "get_weather", {"city": "Lima"}, '{"celsius": 23, "sky": "overcast"}', "23"),
    Task("What time is it?", "get_time", {}, "09:15", "9:15"),
    Task("Tell me the current time, please.", "get_time", {}, '{"time": "11:42", "zone": "UTC"}', "11:42"),
    Task("What is the share price of AAPL?", "get_stock_price", {"ticker": "AAPL"}, "187.44", "187.44"),
    Task("How is NVDA trading today?", "get_stock_price", {"ticker": "NVDA"}, '{"usd": 131.2}', "131.2"),
    Task("Where is my order A1029?", "track_order", {"order_id": "A1029"}, "Shipped, arrives on Friday", "Friday"),
    Task("Has order Z77 been sent?", "track_order", {"order_id": "Z77"}, '{"status": "cancelled"}', "cancel"),
    Task("What is Maria's phone number?", "find_phone_number", {"name": "Maria"}, "555-0142", "555-0142"),
    Task("I need to ring Tom. Find his number.", "find_phone_number", {"name": "Tom"}, '["555-0199"]', "555-0199"),
    Task(
        "Convert 100 USD to EUR.", "convert_currency", {"amount": 100, "source": "USD", "target": "EUR"}, "91.5", "91.5"
    ),
    Task(
        "How much is 20 GBP in JPY?",
        "convert_currency",
        {"amount": 20, "source": "GBP", "target": "JPY"},
        '{"amount": 3810, "currency": "JPY"}',
        "3,?810",
    ),
    Task("How many units of glue do we have?", "count_stock", {"product": "glue"}, "412", "412"),
    Task("Check how much rope is in the warehouse.", "count_stock", {"product": "rope"}, '{"units": 37}', "37"),
    Task("Book a table for 4 at 19:30.", "book_table", {"guests": 4, "time": "19:30"}, "Booked, reference K82", "K82"),
    Task(
        "Reserve a table at 12:00 for 2 guests. Which table do we get?",
        "book_table",
        {"guests": 2, "time": "12:00"},
        '{"confirmed": true, "table": 14}',
        "14",
    ),
]
WITHOUT_TOOLS = {
    "What is the capital of Norway?": "Oslo",
    "Who wrote Hamlet?": "Shakespeare",
    "Which planet is the largest?": "Jupiter",
    "Say hello in Spanish.": "hola",
    "Which gas do plants take in?": "carbon dioxide|CO2",
}


def tools_around(index: int) -> list[dict[str, Any]]:
    """Return three functions, among them that of task `index`, whose place varies from task to task."""
    names = list(FUNCTIONS)
    own = names.index(TASKS[index].function)
    tools = []
    for offset in range(3):
        name = names[(own + 3 * (offset - index % 3)) % len(names)]
        description, types = FUNCTIONS[name]
        properties = {key: {"type": kind} for key, kind in types.items()}
        parameters = {"type": "object", "properties": properties, "required": list(types)}
        function = {"name": name, "description": description, "parameters": parameters}
        tools.append({"type": "function", "function": function})
    return tools


def is_answer(done: Completion, fact: str) -> bool:
    has_markup = re.search(r"[<>{}\[\]]", done.content)
    return not done.tool_calls and not has_markup and bool(re.search(fact, done.content, re.IGNORECASE))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--show", action="store_true", help="Print every reply.")
    options = parser.parse_args()
    engine = Engine(options.model, threads=options.threads)

    def reply(messages: list[dict[str, Any]], index: int) -> Completion:
        done = engine.generate(messages, SamplingParams(temperature=0, max_tokens=80, tools=tools_around(index)))
        if options.show:
            print(repr(done.text), flush=True)
        return done

    num_calls = num_answers = num_plain = 0
    for index, task in enumerate(TASKS):
        chat: list[dict[str, Any]] = [{"role": "user", "content": task.question}]
        calls = [(call.name, json.loads(call.arguments)) for call in reply(chat, index).tool_calls]
        num_calls += calls == [(task.function, task.arguments)]
        function = {"name": task.function, "arguments": json.dumps(task.arguments)}
        chat.append({"role": "assistant", "tool_calls": [{"id": "call_1", "type": "function", "function": function}]})
        chat.append({"role": "tool", "tool_call_id": "call_1", "content": task.result})
        num_answers += is_answer(reply(chat, index), task.fact)
    for index, (question, fact) in enumerate(WITHOUT_TOOLS.items()):
        num_plain += is_answer(reply([{"role": "user", "content": question}], index), fact)
    print(f"Right calls: {num_calls} of {len(TASKS)}. Right final answers: {num_answers} of {len(TASKS)}.")
    print(f"Right answers where no function is needed: {num_plain} of {len(WITHOUT_TOOLS)}.")


if __name__ == "__main__":
    main()
