"""Retrieve, rerank, generate: a pipeline of three pretrained models in a plain class.

Needs the `examples` extra, and downloads about 500 MB from the Hugging Face hub the first time.
"""

from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import graphprof

PASSAGES = [
    "The Danube rises in the Black Forest and flows into the Black Sea.",
    "The Rhine flows from the Swiss Alps to the North Sea.",
    "Vienna, Bratislava, Budapest and Belgrade all stand on the Danube.",
    "The Loire is the longest river that lies wholly in France.",
    "Lake Geneva is fed and drained by the Rhone.",
    "The Volga empties into the Caspian Sea.",
    "Mont Blanc is the highest mountain of the Alps.",
    "The Elbe passes Dresden and Hamburg on its way north.",
]
QUESTION = "Which sea does the Danube flow into?"


class Rag:
    def __init__(self):
        self.embedder = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
        self.reranker = CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2", device="cpu")
        self.tokenizer = AutoTokenizer.from_pretrained("google/flan-t5-small")
        self.generator = AutoModelForSeq2SeqLM.from_pretrained("google/flan-t5-small")
        self.index = self.embedder.encode(PASSAGES, normalize_embeddings=True)

    def retrieve(self, question):
        scores = self.index @ self.embedder.encode(question, normalize_embeddings=True)
        return [PASSAGES[position] for position in scores.argsort()[::-1][:4]]

    def predict(self, question):
        candidates = self.retrieve(question)
        scores = self.reranker.predict([(question, passage) for passage in candidates])
        prompt = f"{candidates[scores.argmax()]}\n\nQuestion: {question}"
        tokens = self.generator.generate(**self.tokenizer(prompt, return_tensors="pt"), max_new_tokens=16)
        return self.tokenizer.decode(tokens[0], skip_special_tokens=True)


def main():
    rag = Rag()
    print(rag.predict(QUESTION), end="\n\n")  # Also the warm-up.

    with graphprof.Profiler(rag) as profiler:
        for _ in range(10):
            rag.predict(QUESTION)
        with profiler.metering():
            rag.predict(QUESTION)

    print(profiler.report().table(depth=1), end="\n\n")
    print(profiler.summary(print_table=True, tablefmt="github"))
    return profiler.report()


if __name__ == "__main__":
    main()
