"""sentence-transformers. Its models are torch modules that users do not call through `forward`."""

from graphprof import register_adapter

register_adapter(
    "sentence_transformers.SentenceTransformer", entries=["encode_query", "encode_document"], default_method="encode"
)
register_adapter("sentence_transformers.CrossEncoder", entries=["rank"], default_method="predict")
