"""Ask why the pipeline of rag.py is slow, act on the first finding, and prove the gain.

Needs the `examples` extra, and downloads about 500 MB from the Hugging Face hub the first time.
"""

import torch
from rag import QUESTION, Rag

import graphprof

rag = Rag()
answer = rag.predict(QUESTION)
before = graphprof.explain(rag, QUESTION, repeats=10)
print(before.table(depth=1), end="\n\n")

# On a CPU the first finding is the generator, which reads its decoder's weights again for each token that it makes.
# Weights in int8 are a quarter of the size.
slowest = getattr(rag, before.findings[0].node.partition(".")[0])
torch.ao.quantization.quantize_dynamic(slowest, {torch.nn.Linear}, inplace=True)
after = graphprof.explain(rag, QUESTION, repeats=10)

print(graphprof.compare({"float32": before, "int8": after}, by="node", max_rows=6), end="\n\n")
print(f"The answer was {answer!r}, and is now {rag.predict(QUESTION)!r}.", end="\n\n")
print("Next:", after.findings[0])
