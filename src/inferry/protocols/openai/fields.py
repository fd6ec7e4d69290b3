"""The fields of OpenAI, vLLM and llama.cpp that our bodies do not declare."""

from typing import Any

from inferry.protocols import fields
from inferry.protocols.fields import BACKGROUND_HEADER as BACKGROUND_HEADER
from inferry.protocols.fields import UnknownFields as UnknownFields

# Those that cannot change a result here.
HARMLESS = {
    "annotations",
    "cache_control",
    "disable_any_whitespace",
    "disable_fallback",
    "include_obfuscation",
    "index",
    "parsed",
    "parsed_arguments",
    "guided_decoding_backend",
    "metadata",
    "prediction",
    "priority",
    "prompt_cache_breakpoint",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "user",
}
# Those that would, each with the one value that asks for nothing.
NEUTRAL: dict[str, object] = {
    "add_special_tokens": False,
    "allowed_token_ids": None,
    "audio": None,
    "bad_words": [],
    "best_of": 1,
    "cache_salt": None,
    "chat_template": None,
    "disable_additional_properties": False,
    "documents": [],
    "dry_multiplier": 0,
    "dynatemp_range": 0,
    "echo": False,
    "function_call": "none",
    "functions": [],
    "guidance_scale": None,
    "guided_whitespace_pattern": None,
    "include_reasoning": True,
    "include_stop_str_in_output": False,
    "length_penalty": 1,
    "logits_processors": [],
    "lora": [],
    "max_chunks_per_doc": None,
    "max_completion_tokens": None,
    "max_tokens_per_doc": None,
    "min_keep": 0,
    "min_tokens": 0,
    "mirostat": 0,
    "modalities": ["text"],
    "moderation": None,
    "n_probs": 0,
    "num_inference_steps": None,
    "output_compression": 100,
    "partial_images": 0,
    "prefix": False,
    "prompt_embeds": None,
    "prompt_logprobs": None,
    "rank_fields": None,
    "raw_scores": False,
    "return_token_ids": False,
    "return_tokens_as_token_ids": False,
    "samplers": None,
    "store": False,
    "stream": False,
    "structural_tag": None,
    "style": None,
    "suffix": "",
    "tfs_z": 1,
    "tools": [],
    "top_a": 0,
    "top_n_sigma": -1,
    "truncate_prompt_tokens": None,
    "truncation_direction": "right",
    "typical_p": 1,
    "use_beam_search": False,
    "verbosity": "medium",
    "web_search_options": None,
    "whitespace_pattern": None,
    "xtc_probability": 0,
}
FIELD_RULES = fields.FieldRules(HARMLESS, NEUTRAL)


def read_body(data: Any, kind: type[fields.BodyT]) -> tuple[fields.BodyT, list[str]]:
    return fields.read_body(data, kind, FIELD_RULES)
