"""Small chat templates, each of which makes a demand that some real template makes."""


def _template(turn="{{ m.content }}", call="", before="", check=""):
    return (
        before
        + "{% for m in messages %}"
        + check
        + "[{{ m.role }}]"
        + turn
        + "{% for c in m.tool_calls or [] %}"
        + call
        + "{% endfor %}{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
    )


def _refuse_if(condition):
    return "{% if " + condition + " %}{{ raise_exception('not like that') }}{% endif %}"


_TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}"
_JSON_CALL = '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}'
_TAGGED_CALL = f"<tool_call>{_JSON_CALL}</tool_call>"
_XML_CALL = (
    "<tool_call><function={{ c.function.name }}>{% for key, value in c.function.arguments | items %}"
    "<parameter={{ key }}>{{ value }}</parameter>{% endfor %}</function></tool_call>"
)
_ALTERNATION = (
    "{% for m in messages if m.role != 'tool' and not m.tool_calls and (m.role != 'system' or m != messages[0]) %}"
    + _refuse_if("m.role != loop.cycle('user', 'assistant') or m.role == 'assistant' and not m.content")
    + "{% endfor %}"
)
_NINE_CHARS = _refuse_if("c.id | length != 9")
_MISTRAL = {"before": _ALTERNATION + _TOOLS, "check": _refuse_if("m.role == 'tool' and m.tool_call_id | length != 9")}

HERMES = _template(call=_TAGGED_CALL, before=_TOOLS)
XML = _template(call=_XML_CALL, before=_TOOLS, check=_refuse_if("m.role == 'system' and not loop.first"))
LLAMA = _template(
    "{% if 'tool_calls' not in m %}{{ m.content }}{% endif %}",
    _JSON_CALL.replace('"arguments"', '"parameters"'),
    _TOOLS,
    _refuse_if("'tool_calls' in m and m.tool_calls | length != 1"),
)
MISTRAL = _template(call="[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}", **_MISTRAL)
MISTRAL_IDS = _template(
    call=_NINE_CHARS + "[TOOL_CALLS]{{ c.function.name }}[CALL_ID]{{ c.id }}[ARGS]{{ c.function.arguments | tojson }}",
    **_MISTRAL,
)
MISTRAL_LIST = _template(
    call=_NINE_CHARS + "[TOOL_CALLS][" + _JSON_CALL[:-1] + ', "id": "{{ c.id }}"}]',
    **_MISTRAL,
)
MISTRAL_THINKS = "Think inside [THINK] and [/THINK]." + MISTRAL
GEMMA = (
    "{% macro show(v) %}{% if v is string %}<|\"|>{{ v }}<|\"|>{% elif v is mapping %}{{ '{' }}"
    "{% for key, each in v | dictsort %}{{ key }}:{{ show(each) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}" + _TOOLS + "{% for m in messages if m.role != 'tool' %}"
    "[{{ m.role }}]{% if m.tool_calls and m.reasoning_content %}<|channel>thought {{ m.reasoning_content }}<channel|>"
    "{% endif %}{% for c in m.tool_calls or [] %}<|tool_call>call:{{ c.function.name }}{{ show(c.function.arguments) }}"
    "<tool_call|><|tool_response>{% for r in messages if r.tool_call_id == c.id %}{{ r.content }}{% endfor %}"
    "{% endfor %}{{ m.content }}{% endfor %}{% if messages[-1].role != 'tool' %}[assistant]"
    "{% if enable_thinking is false %}<|channel>thought\n<channel|>{% endif %}"
    "{% elif begun %}<|channel>thought\n{% endif %}"
)
HARMONY = (
    "{{ reasoning_effort }}" + _TOOLS + "{% for m in messages %}<|start|>{{ m.role }}{% if m.tool_calls %}"
    + _refuse_if("m.content and m.thinking")
    + "{% if m.content or m.thinking %}<|channel|>analysis<|message|>{{ m.content or m.thinking }}<|end|>"
    "<|start|>assistant{% endif %}{% set f = m.tool_calls[0].function %} to=functions.{{ f.name }}"
    "<|channel|>commentary<|message|>{{ f.arguments | tojson }}<|call|>{% else %}"
    "{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)  # fmt: skip
_ANY_ROLE = "{% for m in messages %}[{{ m.role }}]{{ m.content + '' }}FIELD{% endfor %}[assistant]"
GRANITE = (
    "{% if tools %}Put calls after <|tool_call|>. {{ tools | tojson }}{% elif thinking %}Use <think></think> and then "
    "<response></response>.{% endif %}" + _ANY_ROLE.replace("FIELD", "")
)
PHI = _ANY_ROLE.replace("FIELD", "{% if m.role == 'system' and m.tools %}<|tool|>{{ m.tools }}<|/tool|>{% endif %}")
SMOLLM3 = "{% if xml_tools %}{{ xml_tools | tojson }} go in <tool_call>{% endif %}" + _ANY_ROLE.replace("FIELD", "")
_LIST_OF_TOOLS = "{% if tools %}List of tools: {{ tools | tojson }}{% endif %}"
LFM2 = _LIST_OF_TOOLS + _ANY_ROLE.replace("FIELD", "")
LFM2_5 = _template(
    call="<|tool_call_start|>[{{ c.function.name }}({% for key, value in c.function.arguments | items %}"
    "{{ key }}='{{ value }}'{{ ', ' if not loop.last }}{% endfor %})]<|tool_call_end|>",
    before=_LIST_OF_TOOLS,
)
DEMANDING = {
    "lfm2": LFM2,
    "harmony": HARMONY,
    "granite": GRANITE,
    "tools in the system message": PHI,
    "tools under another name": SMOLLM3,
    "reasoning in the content": MISTRAL_THINKS,
    "xml": XML,
    "one call a turn": LLAMA,
    "short ids and alternating roles": MISTRAL_IDS,
    "content is concatenated": _template("{{ ' ' + m.content }}", _TAGGED_CALL, _TOOLS),
    "only the first call shows": _template(call="{% if loop.first %}" + _TAGGED_CALL + "{% endif %}", before=_TOOLS),
    "calls show only with tools": _template(call="{% if tools %}" + _TAGGED_CALL + "{% endif %}", before=_TOOLS),
    "null content and arguments as text": _template(
        call="{% if m.content is none %}{{ c.function.name + c.function.arguments }}{% endif %}"
    ),
    "arguments are printed as they are": _template(call="{{ c.function.name }}{{ c.function.arguments }}"),
    "results need a name": _template("{{ m.name + ':' if m.role == 'tool' }}{{ m.content }}", _TAGGED_CALL, _TOOLS),
    "no system role": _template(check=_refuse_if("m.role != loop.cycle('user', 'assistant')")),
    "other roles are dropped": _template("{{ m.content if m.role in ('user', 'assistant') }}"),
    "later system messages are dropped": _template("{{ m.content if m.role != 'system' or loop.first }}"),
    "tools must be a list": _template(
        call=_TAGGED_CALL, before="{% for t in tools %}{{ t.function.description + t.function.name }}{% endfor %}"
    ),
    "content must be parts": _template("{% for part in m.content %}{{ part.text }}{% endfor %}"),
    "fields are set": _template("{% set m.content = (m.content or '') ~ '.' %}{{ m.content }}"),
}
