"""GGUF files that are little more than a vocabulary, and texts that are hard to tokenize."""

import json
import random

import gguf
import numpy as np
import tokenizers

from inferry.checkpoints import hub

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, BYTE = 1, 2, 3, 4, 6
WIDTH = 32
AWKWARD = [
    "Hello world", " Hello  world ", "it's THEY'RE we'Ve l'été", "camelCaseWord HTTPServer's",
    "1 12 123 1234 12345 1234567 3.14159 ٣٤٥٦ ½²", "a\nb\n\nc\r\nd \n e\t\tf", "x = a/b;\n//c\n/",
    "(a|b), [c]... $5+<6>^~`q` _x #tag", "   ", "\n \n  \n", " " * 37 + "a" + " " * 20, "\n" * 35,
    "你好，世界。日本語のテキスト 한국어 ㄅㄆ", "привет мир Ελλάδα", "नमस्ते दुनिया। สวัสดี",
    "مرحبا، بالعالم", "e\u0301te\u0301 a\u200cb", "🦙 👩\u200d🚀 ✓ €", "“quoted” — dash…",
    "a\u00a0b\u3000c", "Müller õ", "<b>bold</b> <table>",
]  # fmt: skip


def random_texts(count, seed=0):
    """Scraps of the awkward texts, joined."""
    rng = random.Random(seed)

    def scrap():
        text = rng.choice(AWKWARD)
        start = rng.randrange(len(text))
        return text[start : start + rng.randint(1, 12)]

    return ["".join(scrap() for _ in range(rng.randint(1, 8))) for _ in range(count)]


def byte_level(texts, size):
    """BPE that was trained on whole texts. Its merges span words, so each cut shows in the ids."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    spelling = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = spelling
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=spelling.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    return {
        "model": "gpt2",
        "tokens": tokens,
        "token_type": [CONTROL] * 2 + [NORMAL] * (len(tokens) - 2),
        "merges": [" ".join(pair) for pair in model["merges"]],
        "bos_token_id": 0,
        "eos_token_id": 1,
    }


def save(path, keys, *, name="", template=None):
    """A Llama of one random layer. `keys` are those under `tokenizer.ggml`."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_name(name)
    for key, value in keys.items():
        add = {int: writer.add_uint32, str: writer.add_string, bool: writer.add_bool}
        add.get(type(value), writer.add_array)(f"tokenizer.ggml.{key}", value)
    if template:
        writer.add_chat_template(template)
    writer.add_block_count(1)
    writer.add_context_length(512)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)

    rng = np.random.default_rng(0)
    matrices = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]
    rows = {"token_embd": len(keys["tokens"])} | {f"blk.0.{each}": WIDTH for each in matrices}
    for matrix, count in rows.items():
        writer.add_tensor(f"{matrix}.weight", rng.normal(0, 0.1, (count, WIDTH)).astype(np.float16))
    for norm in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(f"{norm}.weight", np.ones(WIDTH, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def open_checkpoint(path):
    return hub.look_inside(hub.open_folder(str(path)))
