"""Tiny twins of today's embedders and rerankers, and a way to run a task with no worker."""

import json

import numpy as np
import tokenizers
import torch
import transformers
from safetensors.torch import save_file
from tokenizers import processors

from inferry.backends.choice import open_model
from inferry.core.limits import Limits
from inferry.core.options import ModelOptions
from inferry.core.reports import Finished
from inferry.pipelines.engine import Engine
from inferry.protocols.openai import pipelines as wire
from inferry.service.runtimes import Opened, Services, make_runtime
from inferry.service.wire import Grant
from tests.support import encoders, twins

LENGTH = 640  # Above that at which a text runs in steps.
LONG = " ".join(encoders.SENTENCES[:80])
TEXTS = [encoders.SENTENCES[0], "Hi", "Élan in 東京", LONG[:400], LONG[:1150]]
SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "initializer_range": 0.15,
    "max_position_embeddings": LENGTH,
}
DECODER = {"num_key_value_heads": 2, "head_dim": 32}
FIELDS = {
    "bert": {},
    "distilbert": {"hidden_dim": 96},
    "mpnet": {"max_position_embeddings": LENGTH + 2},
    "nomic_bert": {},
    "modernbert": {"local_attention": 48, "cls_token_id": 1, "sep_token_id": 2},
    "qwen3": DECODER | {"tie_word_embeddings": True},
    "gemma3_text": DECODER
    | {
        "use_bidirectional_attention": True,
        "sliding_window": 48,
        "query_pre_attn_scalar": 32,
        "num_hidden_layers": 6,
    },
}
# For a text and for a pair, in the families whose vocabulary is BPE.
FRAMES = {
    "modernbert": ("[CLS] $A [SEP]", "[CLS] $A [SEP] $B [SEP]"),
    "qwen3": ("$A <|endoftext|>", "$A $B <|endoftext|>"),
    "gemma3_text": ("<bos> $A <eos>", "<bos> $A $B <eos>"),
}
ROLES = {
    "modernbert": {"cls_token": "[CLS]", "sep_token": "[SEP]"},
    "qwen3": {"eos_token": "<|im_end|>"},
    "gemma3_text": {"bos_token": "<bos>", "eos_token": "<eos>"},
}
MARKERS = [
    "[PAD]",
    "[CLS]",
    "[SEP]",
    "<bos>",
    "<eos>",
    "<|endoftext|>",
    "<|im_start|>",
    "<|im_end|>",
]
PROMPTS = {"query": "Instruct: find it\nQuery:", "document": ""}
# As the model card of Qwen3-Reranker has them.
VERDICT_PREFIX = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n"
)
VERDICT_SUFFIX = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
USUAL_TASK = "Given a web search query, retrieve relevant passages that answer the query"


def make_tokenizer(family, framed=True):
    if family not in FRAMES:
        pieces = encoders.word_pieces()
        if family == "mpnet":  # It pads with token 1.
            pieces = [pieces[1], pieces[0], *pieces[2:]]
        vocabulary = {piece: token for token, piece in enumerate(pieces)}
        names = ["input_ids", "attention_mask"]
        names += ["token_type_ids"] if family in ("bert", "nomic_bert") else []
        return transformers.BertTokenizer(
            vocabulary, model_max_length=LENGTH, model_input_names=names
        )
    definition = json.loads(twins.make_tokenizer(pieces=["yes", "no"]).backend_tokenizer.to_str())
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(definition))
    tokenizer.add_special_tokens(MARKERS)
    single, pair = FRAMES[family] if framed else ("$A", "$A $B")
    markers = [(piece, tokenizer.token_to_id(piece)) for piece in MARKERS]
    tokenizer.post_processor = processors.TemplateProcessing(single, pair, markers)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="[PAD]",
        model_max_length=LENGTH,
        model_input_names=["input_ids", "attention_mask"],
        **ROLES[family],
    )


def save(folder, family, head="", labels=None, tokenizer=None, **fields):
    tokenizer = tokenizer or make_tokenizer(family, framed=head != "ForCausalLM")
    if labels:
        fields["id2label"] = dict(enumerate(labels))
        fields["label2id"] = {label: index for index, label in enumerate(labels)}
    tokens = {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id}
    tokens |= {"bos_token_id": None, "eos_token_id": None}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        family, **SHAPE | tokens | FIELDS.get(family, {}) | fields
    )
    model = getattr(transformers, f"AutoModel{head}").from_config(config)
    twins.disturb(model)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def save_embedder(folder, family, **fields):
    """With the modules of the family's published model."""
    save(folder, family, **fields)
    width = SHAPE["hidden_size"]
    mode = {"qwen3": "lasttoken", "bert": "cls_token"}.get(family, "mean_tokens")
    pooling = {"pooling_mode_mean_tokens": False, f"pooling_mode_{mode}": True}
    modules = {"1_Pooling": pooling | {"word_embedding_dimension": width}}
    if family == "gemma3_text":
        plain = {"bias": False, "activation_function": "torch.nn.modules.linear.Identity"}
        modules["2_Dense"] = plain | {"in_features": width, "out_features": 96}
        modules["3_Dense"] = plain | {"in_features": 96, "out_features": width}
    modules[f"{len(modules) + 1}_Normalize"] = {}
    write_modules(folder, modules)
    (folder / "config_sentence_transformers.json").write_text(json.dumps({"prompts": PROMPTS}))
    return folder


def write_modules(folder, modules, package="sentence_transformers.models"):
    listed = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for path, config in modules.items():
        (folder / path).mkdir()
        (folder / path / "config.json").write_text(json.dumps(config))
        listed.append({"path": path, "type": f"{package}.{path[2:]}"})
        if "Dense" in path:
            weight = torch.randn(config["out_features"], config["in_features"])
            save_file({"linear.weight": weight}, folder / path / "model.safetensors")
    listed = [each | {"idx": index, "name": str(index)} for index, each in enumerate(listed)]
    (folder / "modules.json").write_text(json.dumps(listed))


def verdict(folder, query, document, task=USUAL_TASK):
    """Qwen3-Reranker's score, by the steps of its model card. The texts hold no special token."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    asked = f"<Instruct>: {task}\n<Query>: {query}\n<Document>: {document}"
    tokens = tokenizer.encode(VERDICT_PREFIX) + tokenizer.encode(asked, split_special_tokens=True)
    tokens += tokenizer.encode(VERDICT_SUFFIX)
    with torch.no_grad():
        logits = encoders.load(folder)(torch.tensor([tokens])).logits[0, -1]
    return float(logits[tokenizer.convert_tokens_to_ids(["yes", "no"])].softmax(0)[0])


class InProcess:
    """A worker's runtime and engine in the test's own process, which spares a worker's start."""

    def __init__(self, path, quant="f32", backend="native", **options):
        options = ModelOptions(source=str(path), backend=backend, quant=quant, **options)
        self.runtime = make_runtime(Opened(*open_model(options, id), options, Limits()))
        self.reports = []
        services = Services(lambda step: self.reports.extend(step.reports), id, id, None)
        self.engine, self.info = self.runtime.load(Grant(0, 0, 1, 0), services)
        assert isinstance(self.engine, Engine)

    def begin(self, key, task, inputs, **parameters):
        request = wire.pipeline_request(inputs, wire.read_parameters(task, parameters), None)
        self.runtime.prepare(request).begin(key)
        return request

    def __call__(self, task, inputs, **parameters):
        request = self.begin(0, task, inputs, **parameters)
        while self.engine.step():
            pass
        _, end = self.reports[-1]
        assert isinstance(end, Finished)
        assert end.failure is None, end.failure
        return wire.json_outputs(end.answer, request.parameters)

    def embed(self, texts, **parameters):
        return np.array(self("feature-extraction", texts, **parameters))

    def scores(self, query, documents, **parameters):
        """In the order of the documents."""
        (ranked,) = self("text-ranking", {"query": query, "documents": documents}, **parameters)
        return [each["score"] for each in sorted(ranked, key=lambda each: each["index"])]
