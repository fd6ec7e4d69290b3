"""The torch backend for pipelines."""

import inspect
from collections.abc import Callable, Sequence
from itertools import groupby

import numpy as np
import torch
from PIL.Image import Image

from inferry.backends.encoder import HIDDEN, LOGITS, MASK, PIXELS, TOKEN_TYPES, TOKENS, Item
from inferry.backends.padding import collate, split
from inferry.backends.signature import model_outputs, token_inputs
from inferry.backends.torch import device as devices
from inferry.backends.torch.loading import (
    check_shape,
    load_image_processor,
    load_model,
    read_config,
)
from inferry.backends.torch.model import TorchModel
from inferry.checkpoints import kinds, rerankers
from inferry.checkpoints.folder import Checkpoint
from inferry.checkpoints.readers import open_tensors
from inferry.core.errors import UnsupportedModelError
from inferry.core.events import Progress
from inferry.core.limits import Limits
from inferry.core.options import ModelOptions
from inferry.core.results import TensorInfo

AUTO_CLASSES = {head: f"AutoModel{suffix}" for suffix, head in kinds.HEADS.items()}
AUTO_CLASSES["verdict"] = "AutoModelForCausalLM"


class TorchEncoder(TorchModel):
    """Runs a pipeline's model on transformers, in padded batches."""

    pads = True

    def __init__(self, checkpoint: Checkpoint, options: ModelOptions, limits: Limits) -> None:
        self._head = kinds.head_of(checkpoint)
        self._config = read_config(checkpoint)
        device = devices.usable_device(options.device)
        dtype = devices.float_type(options.quant, torch.float32)
        super().__init__(checkpoint, open_tensors(checkpoint), device, dtype)
        self.architecture = self._config.model_type
        self.batch_size = 1024 if self._device.type == "cpu" else 16384
        self.labels: list[str | int] = []
        self.max_length: int | None = None

    def load(self, threads: int, on_progress: Callable[[Progress], None]) -> None:
        self.use_threads(threads)
        auto_class = AUTO_CLASSES[self._head] if self._head else "AutoModel"
        model = load_model(self._checkpoint, auto_class, self._config, self._dtype, self._device)
        config = self._config
        self._model = model
        self._body = model.get_encoder() if config.is_encoder_decoder else model.base_model
        if model.main_input_name == PIXELS:
            self._processor = load_image_processor(self._checkpoint)
            self.inputs = [TensorInfo(PIXELS, "float32", ["batch", 3, "height", "width"])]
            width = None
        elif model.main_input_name == TOKENS:
            names = [TOKENS, MASK]
            takes_types = TOKEN_TYPES in inspect.signature(model.forward).parameters
            if takes_types and getattr(config, "type_vocab_size", 0) > 1:
                names.append(TOKEN_TYPES)
            self.inputs = token_inputs(*names)
            width = getattr(config, "hidden_size", None)
        else:
            raise UnsupportedModelError(
                f"no task gives {self.architecture} its {model.main_input_name}"
            )
        self.outputs = model_outputs(self._head, config.num_labels, width)
        if self._head == "verdict":
            yes, no = rerankers.verdict_tokens(self._checkpoint)
            rows = model.get_output_embeddings().weight.detach()
            self._verdict_weights = rows[yes].float() - rows[no].float()

    def picture(self, image: Image) -> Item:
        check_shape(image)
        return {PIXELS: np.asarray(self._processor(images=[image])[PIXELS][0], np.float32)}

    def run(self, items: Sequence[Item], outputs: Sequence[str]) -> list[Item]:
        end_token = getattr(self._config, "eos_token_id", None)
        if not self._config.is_encoder_decoder or end_token is None:
            return self._run(items, outputs)
        # BART finds a text's end by its end tokens, and wants as many in each text of a batch.
        results = []
        for _, group in groupby(items, lambda item: np.sum(item.get(TOKENS) == end_token)):
            results += self._run(list(group), outputs)
        return results

    def _run(self, items: Sequence[Item], outputs: Sequence[str]) -> list[Item]:
        batch = collate(items, kinds.pad_token_of(self._checkpoint))
        with devices.computing(self._device):
            inputs = {}
            for name, values in batch.items():
                dtype = self._dtype if name == PIXELS else None
                inputs[name] = torch.from_numpy(values).to(self._device, dtype)
            runs_body = HIDDEN in outputs or self._head == "verdict"
            module = self._body if runs_body else self._model
            result = dict(module(**inputs, return_dict=True))
            if self._head == "verdict":
                last_vectors = result[HIDDEN][torch.arange(len(items)), inputs[MASK].sum(1) - 1]
                result[LOGITS] = last_vectors.float() @ self._verdict_weights[:, None]
            arrays = {name: result[name].float().cpu().numpy() for name in outputs}
        return split(arrays, items, self.outputs)
