"""Compare DistilBERT in fp32 and dynamic int8, and typeset the table.

Writes quantization.tex and, if pdflatex is installed, quantization.pdf into the folder given, or this one.
"""

import shutil
import subprocess
import sys
from pathlib import Path

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import graphprof

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
REVIEWS = [
    "A patient, generous film that earns every one of its tears.",
    "Two hours of noise in search of a reason to exist.",
    "The cast is game, but the script gives them nothing to play.",
    "I went in expecting little and came out grinning.",
    "It looks wonderful and means almost nothing.",
    "Sharp, funny and over too soon.",
    "By the third twist I had stopped caring who did it.",
    "A small story, told with great care.",
]

folder = Path(sys.argv[1] if len(sys.argv) > 1 else ".")
batch = AutoTokenizer.from_pretrained(NAME)(REVIEWS, padding=True, return_tensors="pt")
models = {"fp32": AutoModelForSequenceClassification.from_pretrained(NAME)}
models["int8"] = torch.ao.quantization.quantize_dynamic(models["fp32"], {torch.nn.Linear})

with torch.no_grad():
    labels = {name: model(**batch).logits.argmax(1) for name, model in models.items()}
agreement = {name: 100 * (own == labels["fp32"]).float().mean() for name, own in labels.items()}

reports = {name: graphprof.profile(model, kwargs=batch) for name, model in models.items()}
table = graphprof.compare(
    reports, columns=["params", "param_bytes", "macs", "p50_s", "iqr_s", "speedup"], extra={"Same label (%)": agreement}
)
table.show()

table.save(folder / "quantization.tex", label="tab:quantization")
if shutil.which("pdflatex"):
    page = r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{quantization}\end{document}"
    command = ["pdflatex", "-interaction=batchmode", "-jobname=quantization", page]
    subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
    print(f"Wrote {folder / 'quantization.pdf'}")
