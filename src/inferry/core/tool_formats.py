"""The values of the option `tool_format`. Each but `auto` names a reply format."""

TOOL_FORMATS = (
    "auto", "apertus", "apriel", "cohere2", "command_r7b", "deepseek_r1", "deepseek_v3_1",
    "deepseek_v3_2", "deepseek_v4", "firefunction", "functionary_v3_1", "functionary_v3_2",
    "gemma4", "generic", "gigachat3", "gigachat3_1", "glm", "granite", "harmony", "hermes",
    "hunyuan", "ifm", "inkling", "kimi_k2", "kimi_k3", "lfm2", "llama3", "minicpm", "minimax_m1",
    "minimax_m2", "minimax_m3", "ministral", "mistral", "mistral_small", "muse", "nemotron", "phi4",
    "qwen3_coder", "seed", "solar",
)  # fmt: skip
