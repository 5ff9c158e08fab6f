"""Chat templates written in the manner of well-known models', each with that family's habits."""

import functools
import tempfile

from samplepool.cluster.model.chat import ChatTemplate
from samplepool.testing import make_tiny_model

TEMPLATES = {
    # It writes any role as it stands, and knows no tools.
    "smol": """
{%- for m in messages %}{{ '<|start|>' + m['role'] + '\n' + m['content'] + '<|end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|start|>assistant\n' }}{% endif %}""",
    # It branches on known roles, strips earlier reasoning, and takes arguments in either form.
    "qwen": """
{%- set ns = namespace(query=-1) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set ns.query = loop.index0 %}{% endif %}
{%- endfor %}
{%- if tools %}{{ '<tools>' + tools | tojson + '</tools>\n' }}{% endif %}
{%- for m in messages %}
  {%- set text = m.content if m.content is string else '' %}
  {%- if m.role in ['system', 'user'] %}{{ '<|start|>' + m.role + '\n' + text + '<|end|>\n' }}
  {%- elif m.role == 'assistant' %}
    {%- set thought = m.reasoning_content or '' %}
    {%- if '</think>' in text %}
      {%- set thought = text.split('</think>')[0].split('<think>')[-1] %}
      {%- set text = text.split('</think>')[-1].lstrip('\n') %}
    {%- endif %}
    {{- '<|start|>assistant\n' }}
    {%- if thought and loop.index0 > ns.query %}<think>{{ thought }}</think>{% endif %}
    {{- text }}
    {%- for call in m.tool_calls or [] %}
      {%- set f = call.function or call %}
      {{- '<call>{"name": "' + f.name + '", "arguments": ' }}
      {{- f.arguments if f.arguments is string else f.arguments | tojson }}{{ '}</call>' }}
    {%- endfor %}
    {{- '<|end|>\n' }}
  {%- elif m.role == 'tool' %}{{ '<|start|>user\n<result>' + text + '</result><|end|>\n' }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|start|>assistant\n' }}
  {%- if enable_thinking is false %}<think></think>{% endif %}
{%- endif %}""",
    # It has the date, trims, asks whether the key tool_calls is there, and needs a mapping.
    "llama": """
{{- bos_token }}
{%- if date_string is not defined %}
  {%- set date_string = strftime_now('%d %b %Y') if strftime_now is defined else '26 Jul 2024' %}
{%- endif %}
{{- '<|head|>system\nToday Date: ' + date_string + '\n' }}
{%- if messages[0].role == 'system' %}
  {{- messages[0].content | trim }}{% set messages = messages[1:] %}
{%- endif %}
{{- '<|eot|>' }}
{%- for m in messages %}
  {%- if 'tool_calls' in m %}
    {%- if m.tool_calls | length != 1 %}{{ raise_exception('One call at a time') }}{% endif %}
    {%- set f = m.tool_calls[0].function %}
    {{- '<|head|>assistant\n{"name": "' + f.name + '", "parameters": ' + f.arguments | tojson }}}
  {%- elif m.role in ('tool', 'ipython') %}{{ '<|head|>ipython\n' + m.content | tojson }}
  {%- else %}{{ '<|head|>' + m.role + '\n' + m.content | trim }}
  {%- endif %}
  {{- '<|eot|>' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|head|>assistant\n' }}{% endif %}""",
    # It puts the system message in a final user turn, checks ids, and prints whole calls.
    "mistral": """
{%- set has_system = messages[0].role == 'system' %}
{{- bos_token }}
{%- for m in (messages[1:] if has_system else messages) %}
  {%- if m.role == 'user' %}
    {{- '[INST]' + (messages[0].content + '\n\n' if has_system and loop.last else '') }}
    {{- m.content + '[/INST]' }}
  {%- elif m.tool_calls is defined and m.tool_calls is not none %}
    {%- for call in m.tool_calls %}
      {%- if call.id | length != 9 %}{{ raise_exception('An id has nine characters') }}{% endif %}
      {{- '[CALL]' + (call.function | tojson)[:-1] + ', "id": "' + call.id + '"}' }}
    {%- endfor %}
    {{- eos_token }}
  {%- elif m.role == 'assistant' %}{{ m.content + eos_token }}
  {%- elif m.role == 'tool' %}{{ '[RESULT]' + m.tool_call_id + ' ' + m.content + '[/RESULT]' }}
  {%- else %}{{ raise_exception('Only user and assistant roles may follow the first message') }}
  {%- endif %}
{%- endfor %}""",
    # It joins parts itself, but reads only the first of a system message's.
    "gemma": """
{%- set prefix = '' %}
{%- if messages[0].role == 'system' %}
  {%- set first = messages[0].content %}
  {%- set prefix = (first if first is string else first[0].text) + '\n\n' %}
  {%- set messages = messages[1:] %}
{%- endif %}
{%- for m in messages %}
  {%- if (m.role == 'user') != loop.index0 is even %}{{ raise_exception('Roles must alternate') }}
  {%- endif %}
  {{- '<turn>' + ('model' if m.role == 'assistant' else m.role) + '\n' }}
  {{- prefix if loop.first else '' }}
  {%- if m.content is string %}{{ m.content | trim }}
  {%- else %}{% for part in m.content if part.type == 'text' %}{{ part.text | trim }}{% endfor %}
  {%- endif %}
  {{- '</turn>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<turn>model\n' }}{% endif %}""",
    # It has the developer role, but only at the start, and looks ahead from each call.
    "gpt-oss": """
{{- '<|start|>system<|message|>Date: ' + strftime_now('%Y-%m-%d') }}
{{- '\nReasoning: ' + reasoning_effort | default('medium') + '<|end|>' }}
{%- if messages[0].role == 'developer' or messages[0].role == 'system' %}
  {{- '<|start|>developer<|message|>' + messages[0].content + '<|end|>' }}
  {%- set messages = messages[1:] %}
{%- endif %}
{%- for m in messages %}
  {%- if m.role == 'assistant' and 'tool_calls' in m %}
    {%- set later = namespace(answered=false) %}
    {%- for next in messages[loop.index:] %}
      {%- if next.role == 'assistant' and 'tool_calls' not in next %}
        {%- set later.answered = true %}
      {%- endif %}
    {%- endfor %}
    {%- if not later.answered and (m.content or m.thinking) %}
      {{- '<|start|>analysis<|message|>' + (m.content or m.thinking) + '<|end|>' }}
    {%- endif %}
    {%- set f = m.tool_calls[0].function %}
    {{- '<|start|>to=' + f.name + '<|message|>' + f.arguments | tojson + '<|call|>' }}
  {%- elif m.role == 'tool' %}{{ '<|start|>result<|message|>' + m.content | tojson + '<|end|>' }}
  {%- elif m.role in ('user', 'assistant') %}
    {{- '<|start|>' + m.role + '<|message|>' }}{% generation %}{{ m.content }}{% endgeneration %}
    {{- '<|end|>' }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}<|start|>assistant{% endif %}""",
    # It writes calls only where the content is null, and needs their arguments as text.
    "deepseek": """
{%- for m in messages %}
  {%- if m.role == 'assistant' and m.content is none %}
    {%- for call in m.tool_calls %}<call>{{ call.function.name + ' ' + call.function.arguments }}
    {%- endfor %}
  {%- else %}<{{ m.role }}>{{ m.content }}
  {%- endif %}
{%- endfor %}""",
    # It reads content only as a list of parts.
    "llava": """
{%- for m in messages %}{{ m.role | upper }}:
  {%- for part in m.content %}{% if part.type == 'text' %} {{ part.text }}{% endif %}{% endfor %};
{%- endfor %}""",
}


@functools.cache
def _folder():
    folder = tempfile.TemporaryDirectory()
    make_tiny_model(folder.name)
    return folder


def pretrained(source):
    """A tokenizer of transformers with this template, or with the one of that name."""
    from transformers import PreTrainedTokenizerFast

    tokenizer = PreTrainedTokenizerFast.from_pretrained(_folder().name, bos_token="<end>")
    tokenizer.chat_template = TEMPLATES.get(source, source) if isinstance(source, str) else source
    return tokenizer


def template(source, date=None):
    return ChatTemplate(pretrained(source), date)


def oracle(chat_template, messages, **variables):
    """What transformers writes."""
    variables.setdefault("add_generation_prompt", not variables.get("continue_final_message"))
    return chat_template.pretrained.apply_chat_template(messages, tokenize=False, **variables)


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def call(arguments, name="weather"):
    function = {"name": name, "arguments": arguments}
    return {"id": "call00001", "type": "function", "function": function}
