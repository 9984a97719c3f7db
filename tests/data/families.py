"""Chat templates in the manner of each major family, with the habits that lose parts of a row."""

END = "<|im_end|>"
_CALL = "{% set f = c.function if c.function is defined else c %}"

TEMPLATES = {
    # ChatML: any role, and neither reasoning nor tools.
    "chatml": "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}",
    # Qwen3: reasoning from a field or from tags, kept in the last turn alone; arguments in either form.
    "qwen": "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}"
    "{% set r = m.reasoning_content or ('</think>' in m.content and m.content.split('</think>')[0][7:]) or '' %}"
    "{% if loop.last %}<think>{{ r }}</think>{% endif %}{{ m.content.split('</think>')[-1] }}"
    "{% for c in m.tool_calls %}" + _CALL + '<call>{"name": "{{ f.name }}", "arguments": '
    "{{ f.arguments if f.arguments is string else f.arguments | tojson }}}</call>{% endfor %}"
    "{% else %}{{ m.content }}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}",
    # Llama 3: trims, prints the date, takes one nested call with an object, and drops the text beside it.
    "llama": "<|bos|>{{ strftime_now('%d %b %Y') }}{{ tools | tojson if tools }}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n\n{% if m.tool_calls %}"
    "{% set f = m.tool_calls[0].function %}{{ f.name }}{{ f.arguments | tojson }}"
    "{% else %}{{ m.content | trim }}{% endif %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n\n{% endif %}",
    # DeepSeek-R1: drops all reasoning, keeps only the last system message, and wants arguments as text.
    "deepseek": "{{ (messages | selectattr('role', '==', 'system') | list)[-1:] | map(attribute='content') | join }}"
    "{% for m in messages %}{% if m.role in ('user', 'tool') %}<|im_start|>{{ m.content }}"
    "{% elif m.role == 'assistant' %}<|bos|>{{ m.content.split('</think>')[-1] }}"
    "{% for c in m.tool_calls %}{{ c.function.name + '\n' + c.function.arguments }}{% endfor %}<|im_end|>"
    "{% endif %}{% endfor %}{% if add_generation_prompt %}<|bos|>{% endif %}",
    # Mistral's first: no branch for a system message or a tool.
    "mistral": "{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% elif m.role == 'assistant' %}{{ m.content }}<|im_end|>{% endif %}{% endfor %}",
    # Gemma: raises for what it cannot render.
    "gemma": "{% for m in messages %}{% if m.role not in ('user', 'assistant') %}"
    "{{ raise_exception('no such role') }}{% endif %}<|im_start|>{{ m.role }}\n{{ m.content | trim }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}",
    # gpt-oss: reasoning under another key, and flat calls whose arguments it walks through.
    "harmony": "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}:"
    "{{ '<analysis>' + m.thinking + '<final>' if m.thinking }}{{ m.content }}{% for c in m.tool_calls %}{{ c.name }}"
    "{% for key, value in c.arguments.items() %} {{ key }}={{ value | tojson }}{% endfor %}{% endfor %}<|im_end|>"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}",
    # Vicuna: no special token at all.
    "vicuna": "{% for m in messages %}{{ m.role | upper }}: {{ m.content }} [END]\n{% endfor %}"
    "{% if add_generation_prompt %}ASSISTANT: {% endif %}",
}
