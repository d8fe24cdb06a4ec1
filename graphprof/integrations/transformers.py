"""transformers: pipelines, tokenizers, processors, and the entries of models besides `forward` and `generate`."""

from graphprof import register_adapter

register_adapter("transformers.Pipeline", stages=["preprocess", "forward", "postprocess"])
register_adapter(
    "transformers.PreTrainedTokenizerBase",
    entries=["batch_decode", "apply_chat_template", "tokenize", "pad"],
    children=lambda tokenizer: (),
)
register_adapter("transformers.PreTrainedModel", entries=["get_text_features", "get_image_features"])
register_adapter("transformers.ProcessorMixin", entries=["batch_decode", "apply_chat_template"])
register_adapter("transformers.ImageProcessingMixin", entries=["preprocess"])
# Its NumPy filters are only a constant of torch's ops.
register_adapter("transformers.WhisperFeatureExtractor", children=lambda extractor: ())
