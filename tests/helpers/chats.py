"""Chat templates for the tokenizer whose token n is "wn", and a model of each kind of cache."""

import torch

from tests.helpers import deepseek, gated_delta, models

PLAIN = (
    "{% for m in messages %}"
    "{{ 'w2' if m.role == 'system' else 'w3' }} {{ m.content }} {% endfor %}w4"
)
# As Qwen's: a reply opens with w5, or w6 without thinking, and only its last word is kept later.
THINKING = (
    "{% for m in messages %}{% if m.role == 'assistant' %}w4 {{ m.content.split()[-1] }} "
    "{% else %}w3 {{ m.content }} {% endif %}{% endfor %}"
    "w4 {{ 'w6' if enable_thinking is false else 'w5' }}"
)
MODELS = {
    "qwen3": models.tiny,
    "sliding": lambda: models.tiny(**models.VARIANTS["sliding"]),
    "qwen3_moe": lambda: deepseek.tiny("qwen3_moe"),
    "deepseek_v3": lambda: deepseek.tiny("deepseek_v3"),
    "deepseek_v32": lambda: deepseek.tiny("deepseek_v32"),
    "deepseek_v4": lambda: deepseek.v4(deepseek.SLIDING, deepseek.SPARSE),
    "qwen3_5": gated_delta.tiny,
}


def chatting(template=PLAIN):
    words = models.tokenizer()
    words.chat_template = template
    return words


def saved(model, folder, template=PLAIN):
    model.save_pretrained(folder)
    chatting(template).save_pretrained(folder)
    return folder


def continued(model, words, count, **arguments):
    """What the model's own `generate` says after these words."""
    ids = models.tokenizer()(words, return_tensors="pt").input_ids
    new = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, **arguments
    )
    return models.tokenizer().decode(new[0, ids.shape[1] :], skip_special_tokens=True)


def replied(model, messages, count, template=PLAIN, **switches):
    words = chatting(template).apply_chat_template(messages, tokenize=False, **switches)
    return continued(model, words, count)
