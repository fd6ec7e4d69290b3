"""Tiny models that transformers builds and saves in the published layout."""

import functools
import json

import tokenizers
import torch
import transformers
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

from tests.support import PROSE

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

SPECIAL = ["<s>", "<|start|>", "<|end|>", "[TOOL_CALLS]", "<|python_tag|>"]
ADDED = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
END = SPECIAL.index("<|end|>")
TEMPLATE = """{{ bos_token }}
{%- if tools %}<|start|>tools
{{ tools | tojson }}<|end|>{% endif %}
{%- for message in messages %}<|start|>{{ message.role }}
{{ message.content }}
{%- for call in message.tool_calls or [] %}
<tool_call>{{ dict(call.function, id=call.id) | tojson }}</tool_call>
{%- endfor %}<|end|>
{% endfor %}
{%- if add_generation_prompt %}<|start|>assistant
{% if enable_thinking is false %}<think></think>{% elif enable_thinking %}<think>{% endif %}
{%- endif %}"""
SHAPE = {
    "hidden_size": 80,  # No multiple of 32, so that padding is exercised.
    "intermediate_size": 136,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.15,
    "bos_token_id": 0,
    "eos_token_id": END,
}


@functools.cache
def _trained(kind):
    tokenizer = tokenizers.Tokenizer(models.BPE(byte_fallback=kind == "sentencepiece"))
    if kind == "sentencepiece":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
        alphabet, fallback = [], [f"<0x{byte:02X}>" for byte in range(256)]
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        alphabet, fallback = pre_tokenizers.ByteLevel.alphabet(), []
    trainer = trainers.BpeTrainer(
        vocab_size=600,
        special_tokens=SPECIAL + fallback,
        initial_alphabet=alphabet,
        show_progress=False,
    )
    tokenizer.train_from_iterator([PROSE[:50000]], trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    definition = json.loads(tokenizer.to_str())
    del definition["added_tokens"][len(SPECIAL) :]
    return json.dumps(definition)


def make_tokenizer(kind="bytes", template=TEMPLATE, pieces=(), added=ADDED):
    """It adds a BOS token, as its template does. `pieces` join the vocabulary, with no merges."""
    definition = json.loads(_trained(kind))
    vocabulary = definition["model"]["vocab"]
    for piece in pieces:
        vocabulary.setdefault(piece, len(vocabulary))
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(definition))
    tokenizer.add_tokens(added)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="<|end|>", chat_template=template
    )


@torch.no_grad()
def disturb(model):
    """Some tensors begin as ones or zeros, which would hide faults."""
    for name, weight in model.state_dict().items():
        if "norm" in name.lower() or "bias" in name:
            weight += 0.3 * torch.randn_like(weight)


def save(folder, model_type, dtype=torch.float32, shard="1GB", tokenizer=None, edit=None, **fields):
    tokenizer = tokenizer or make_tokenizer()
    torch.manual_seed(0)
    fields = SHAPE | {"vocab_size": len(tokenizer)} | fields
    config = transformers.AutoConfig.for_model(model_type, **fields)
    model = transformers.AutoModelForCausalLM.from_config(config)
    disturb(model)
    if edit:
        torch.no_grad()(edit)(model)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    tokenizer.save_pretrained(folder)
    return folder


def save_scripted(folder, parts):
    """A model that answers any prompt with these parts, a few bytes a token, and then ends.

    Its layers add nothing, and its head maps each token to the next.
    """
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    taken = set(make_tokenizer().get_vocab())
    pieces = []
    for part in parts:
        rest = part if part in SPECIAL + ADDED else spell.pre_tokenize_str(part)[0][0]
        while rest:
            fresh = (n for n in range(2, len(rest) - 1) if rest[:n] not in taken)
            size = len(rest) if part in SPECIAL + ADDED else next(fresh, len(rest))
            pieces.append(rest[:size])
            taken.add(rest[:size])
            rest = rest[size:]
    assert len(set(pieces)) == len(pieces), "a scripted model cannot write a token twice"
    tokenizer = make_tokenizer(pieces=[piece for piece in pieces if piece not in ADDED])
    script = tokenizer.convert_tokens_to_ids(pieces)

    def edit(model):
        for weight in model.parameters():
            weight.zero_()
        model.model.norm.weight += 1
        embedding, head = model.model.embed_tokens.weight, model.lm_head.weight
        embedding[:, 0] = 1
        for state, token in enumerate([*script, END]):
            head[token, state] = 10
            if token != END:
                embedding[token] = torch.eye(embedding.shape[1])[state + 1]

    shape = {"hidden_size": 128, "num_hidden_layers": 1, "max_position_embeddings": 2048}
    return save(folder, "llama", tokenizer=tokenizer, edit=edit, **shape)


@functools.cache
def reference(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


@functools.cache
def reference_tokenizer(folder):
    return transformers.PreTrainedTokenizerFast.from_pretrained(folder)


def reference_logits(folder, tokens):
    with torch.no_grad():
        return reference(folder)(torch.tensor([tokens])).logits[0].numpy()


def reference_logprobs(folder, tokens):
    return torch.tensor(reference_logits(folder, tokens)).double().log_softmax(-1).numpy()


IMAGE_TOKENS = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
IMAGE_TOKENS += [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
VISION_TEMPLATE = """{% for message in messages %}<|start|>{{ message.role }}
{% for p in message.content %}{{ '<image>' if p.type == 'image' else p.text }}{% endfor %}<|end|>
{% endfor %}{% if add_generation_prompt %}<|start|>assistant
{% endif %}"""


def save_vision(folder):
    """An Idefics3 with tiles of 72 pixels, 144 patches and 16 tokens."""
    tokenizer = make_tokenizer(template=None, added=[])
    tokenizer.backend_tokenizer.post_processor = processors.ByteLevel()
    tokenizer.add_special_tokens({"additional_special_tokens": IMAGE_TOKENS})
    tower = {
        "hidden_size": 42,
        "intermediate_size": 70,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    config = transformers.Idefics3Config(
        text_config=SHAPE
        | {"model_type": "llama", "vocab_size": len(tokenizer), "max_position_embeddings": 4096},
        vision_config=tower | {"image_size": 72, "patch_size": 6, "initializer_range": 0.15},
        scale_factor=3,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=0,
    )
    torch.manual_seed(0)
    model = transformers.Idefics3ForConditionalGeneration(config)
    disturb(model)
    model.save_pretrained(folder)
    sizes = {"size": {"longest_edge": 288}, "max_image_size": {"longest_edge": 72}}
    pictures = transformers.Idefics3ImageProcessorPil(image_mean=[0.4, 0.5, 0.6], **sizes)
    transformers.Idefics3Processor(pictures, tokenizer, 16, VISION_TEMPLATE).save_pretrained(folder)
    return folder


def reference_inputs(folder, messages, images, **options):
    pictures = transformers.Idefics3ImageProcessorPil.from_pretrained(folder)
    declared, _ = transformers.Idefics3Processor.get_processor_dict(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    processor = transformers.Idefics3Processor(
        pictures, tokenizer, declared["image_seq_len"], declared["chat_template"]
    )
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    return processor(text=text, images=images, return_tensors="pt", **options)


def vision_reference(folder):
    kind = transformers.Idefics3ForConditionalGeneration
    return kind.from_pretrained(folder, dtype=torch.float32).eval()
