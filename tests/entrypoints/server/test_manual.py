"""The examples of docs/server.md and docs/clients.md, against a real model."""

import json
import re
import shlex
from functools import partial
from pathlib import Path

from anthropic import Anthropic
from openai import OpenAI

DOCS = Path(__file__).parents[3] / "docs"
PAGE = (DOCS / "server.md").read_text().replace('"smol"', '"m"')


def test_curl_and_the_client_get_one_text(smol, capsys):
    exec(re.search(r"```py\n(.*?)```", PAGE, re.DOTALL)[1].replace(":8000", f":{smol.port}"), {})
    _, url, _, header, *_, body = shlex.split(re.search(r"```sh\n(curl .*?)```", PAGE, re.DOTALL)[1])
    text = smol.call(url.partition(":8000")[2], body, dict([header.split(": ")]))[1]
    assert json.loads(text)["choices"][0]["message"]["content"] == capsys.readouterr().out != ""


def test_the_one_line_examples_of_the_sdks_get_replies(smol):
    page = (DOCS / "clients.md").read_text().replace('"smol"', '"m"').replace(":8000", f":{smol.port}")
    exported = dict(re.findall(r"\b([A-Z_]+)=(\S+)", page))
    clients = {
        "OpenAI": partial(OpenAI, base_url=exported["OPENAI_BASE_URL"], api_key=exported["OPENAI_API_KEY"]),
        "Anthropic": partial(Anthropic, base_url=exported["ANTHROPIC_BASE_URL"], api_key=exported["ANTHROPIC_API_KEY"]),
    }
    # With one seed, both APIs give one text.
    response, message = (
        eval(f"{call}, extra_body={{'seed': 1}})", clients)
        for call in re.findall(r"`(\w+\(\)\.\w+\.create.*)\)`", page)
    )
    assert response.output_text == message.content[0].text != ""


def test_the_page_lists_every_field_and_metric(server):
    description = json.loads(server.call("/openapi.json")[1])
    fields = set()
    for path, required in ("/v1/chat/completions", "messages"), ("/v1/completions", "prompt"):
        reference = description["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]["$ref"]
        schema = description["components"]["schemas"][reference.removeprefix("#/components/schemas/")]
        assert schema["required"] == [required] and {"seed", "user", "typical_p"} < schema["properties"].keys()
        fields |= schema["properties"].keys()
    metrics = re.findall(r"# TYPE specrace_(\w+)", server.call("/metrics")[1])
    assert [name for name in [*fields, *metrics] if f"`{name}" not in PAGE and "_created" not in name] == []


def test_the_manual_lists_every_route_and_the_fields_of_the_other_apis(server):
    description = json.loads(server.call("/openapi.json")[1])
    bodies = "ResponsesBody", "MessagesBody", "TokenizeBody", "DetokenizeBody"
    bodies += "OllamaChatBody", "OllamaGenerateBody"
    names = [name for body in bodies for name in description["components"]["schemas"][body]["properties"]]
    names += [path for path in description["paths"] if "{" not in path]
    manual = PAGE + (DOCS / "clients.md").read_text()
    assert [name for name in names if f"`{name}`" not in manual] == []
