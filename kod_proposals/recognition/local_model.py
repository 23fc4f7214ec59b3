"""A local open-vocabulary classifier. It selects the name whose text embedding is nearest to the crop's embedding."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path

import platformdirs
import torch
import transformers
from PIL import Image
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from kod_proposals.core.paths import expand_user_path
from kod_proposals.errors import InputError
from kod_proposals.inventory.records import Answer
from kod_proposals.observation.views import View
from kod_proposals.parameters import RecogniserParameters
from kod_proposals.recognition.vocabulary import HOUSEHOLD_VOCABULARY_PATH, read_vocabulary

DEFAULT_MODEL_NAME = "google/siglip-base-patch16-224"
CAPTION_TEMPLATE = "a photo of a {}."
TEXT_BATCH_SIZE = 16
REQUIRED_MODEL_ATTRIBUTES = ("get_image_features", "get_text_features", "logit_scale")


class LocalRecogniser:
    """A `Recogniser` for dual encoders such as SigLIP and CLIP. The confidence is a softmax over the vocabulary."""

    def __init__(self, parameters: RecogniserParameters) -> None:
        self._names = read_vocabulary(expand_user_path(parameters.vocabulary or HOUSEHOLD_VOCABULARY_PATH))
        model_name = parameters.model or DEFAULT_MODEL_NAME
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        try:
            self._model = transformers.AutoModel.from_pretrained(model_name, use_safetensors=True).eval()
            self._processor = transformers.AutoProcessor.from_pretrained(model_name)
        except (OSError, ValueError) as error:
            raise InputError(f"the model {model_name} cannot be loaded: {error}") from error
        if not all(hasattr(self._model, attribute) for attribute in REQUIRED_MODEL_ATTRIBUTES):
            raise InputError(f"the model {model_name} does not embed both images and texts, as SigLIP and CLIP do")
        # OWL-ViT would give every crop the same name, with a high confidence.
        if self._model.config.model_type.startswith("owl"):
            raise InputError(
                f"the model {model_name} is a detector, and has no usable embedding of a whole crop; "
                f"try {DEFAULT_MODEL_NAME}"
            )
        self._text_embeddings = self._load_text_embeddings()

    @torch.inference_mode()
    def recognise(self, view: View) -> Answer | None:
        """Return the vocabulary's most probable name for the crop of `view`."""
        inputs = self._processor(images=Image.fromarray(view.decode_pixels()[..., ::-1]), return_tensors="pt")
        image_embedding = torch.nn.functional.normalize(self._model.get_image_features(**inputs).pooler_output)[0]
        logits = self._model.logit_scale.exp() * self._text_embeddings @ image_embedding
        confidence, name_index = logits.softmax(0).max(0)
        return Answer(self._names[int(name_index)], round(float(confidence), 3))

    def _load_text_embeddings(self) -> torch.Tensor:
        """Return one embedding for each name. They are cached, because they cost as much as a hundred queries."""
        cache_path = self._compute_cache_path()
        with suppress(OSError, SafetensorError):
            return load_file(cache_path)["texts"]
        start_indices = range(0, len(self._names), TEXT_BATCH_SIZE)
        batches = [self._names[start : start + TEXT_BATCH_SIZE] for start in start_indices]
        embeddings = torch.cat([self._embed_names(batch) for batch in batches])
        with suppress(OSError, SafetensorError):  # An unwritable cache only slows the next start.
            cache_path.parent.mkdir(parents=True, exist_ok=True)
            save_file({"texts": embeddings}, cache_path)
        return embeddings

    def _compute_cache_path(self) -> Path:
        """Return the cache file for this model and vocabulary. The embedding of a probe text identifies the model."""
        probe_embedding = self._embed_names(["probe"]).round(decimals=3).tolist()
        cache_key = json.dumps([probe_embedding, CAPTION_TEMPLATE, self._names])
        digest = hashlib.sha256(cache_key.encode()).hexdigest()[:24]
        return platformdirs.user_cache_path("kod_proposals") / f"vocabulary-{digest}.safetensors"

    @torch.inference_mode()
    def _embed_names(self, names: list[str]) -> torch.Tensor:
        captions = [CAPTION_TEMPLATE.format(name) for name in names]
        # SigLIP pools its last token, so it needs the padding that it was trained with.
        inputs = self._processor(text=captions, padding="max_length", truncation=True, return_tensors="pt")
        return torch.nn.functional.normalize(self._model.get_text_features(**inputs).pooler_output)
