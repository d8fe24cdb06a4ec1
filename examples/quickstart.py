"""Time, parameters, FLOPs and memory of a small pipeline in a plain class. Nothing is downloaded."""

import zlib

import torch
from torch import nn

import graphprof


class Tokenizer:
    def encode(self, texts):
        words = [(text.lower().split() + [""] * 64)[:64] for text in texts]
        return torch.tensor([[zlib.crc32(word.encode()) % 5000 for word in row] for row in words])


class Encoder(nn.Module):
    def __init__(self, width, depth):
        super().__init__()
        self.embedding = nn.Embedding(5000, width)
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(width, 4, batch_first=True) for _ in range(depth))

    def forward(self, tokens):
        states = self.embedding(tokens)
        for layer in self.layers:
            states = layer(states)
        return states.mean(1)


class Search:
    def __init__(self, documents):
        self.documents = documents
        self.tokenizer = Tokenizer()
        self.retriever = Encoder(64, 2).eval()
        self.reranker = nn.Sequential(Encoder(128, 3), nn.Linear(128, 1)).eval()
        with torch.no_grad():
            self.index = self.retriever(self.tokenizer.encode(documents))

    @torch.no_grad()
    def predict(self, query):
        scores = self.index @ self.retriever(self.tokenizer.encode([query]))[0]
        candidates = [self.documents[position] for position in scores.topk(4).indices]
        pairs = self.tokenizer.encode([f"{query} {candidate}" for candidate in candidates])
        return candidates[self.reranker(pairs).argmax()]


if __name__ == "__main__":
    search = Search([f"document number {number}" for number in range(100)])

    with graphprof.Profiler(search) as profiler:
        for number in range(20):
            search.predict(f"where is number {number}")
        with profiler.metering():
            search.predict("where is number one")

    profiler.report().show()
