"""A scripted model that does one tool round, with a template that makes the demands of Qwen3.8's."""

import json

from support.scripts import write_script
from support.tiny import EOS

ANSWER = "All done."
_AFTER_RESULT = "\ue100"  # The script ends its call at this token, and goes on from it when a prompt ends with it.

# It checks the effort only while thinking, and wants the system message first and a question from the user.
QWEN38 = (
    "{% set thinks = enable_thinking is not false %}"
    "{% if thinks %}{% set effort = reasoning_effort | default('xhigh') %}"
    "{{ raise_exception('not that effort') if effort not in ('xhigh', 'medium', 'low') }}"
    "{{ 'Effort: ' + effort if effort != 'medium' }}{% endif %}"
    "{{ raise_exception('no question') if not messages | selectattr('role', 'eq', 'user') | list }}"
    "{{ tools | tojson if tools }}{% for m in messages %}"
    "{{ raise_exception('not there') if m.role == 'system' and not loop.first }}"
    "[{{ m.role }}]{{ m.reasoning_content }}{{ m.content }}{% for c in m.tool_calls or [] %}"
    "<tool_call><function={{ c.function.name }}>{% for key, value in c.function.arguments | items %}"
    "<parameter={{ key }}>{{ value }}</parameter>{% endfor %}</function></tool_call>{% endfor %}{% endfor %}"
    "[assistant]{{ '<think>' if thinks else '<think></think>' }}"
)


def write_agent_model(folder, function, arguments, *, context, template=QWEN38):
    """Write a model that thinks and calls a function, or says ANSWER if the chat has a tool's result."""
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    call = f"<tool_call>\n<function={function}>\n{parameters}</function>\n</tool_call>"
    # Other characters have no token, which leaves a prompt about as long as with a real tokenizer.
    write_script(folder, ["I need a tool.</think>", call, _AFTER_RESULT, ANSWER], others="e ")
    ending = "{{ '</think>" + _AFTER_RESULT + "' if messages | selectattr('role', 'eq', 'tool') | list }}"
    settings = {"eos_token": "<eos>", "chat_template": template + ending}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [EOS, 3]}))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": context}))
    return folder
