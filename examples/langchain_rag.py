"""Retrieve, rerank, generate: a LangChain chain of three pretrained models, called whole and as a stream.

Needs the `examples` extra, and downloads about 450 MB from the Hugging Face hub the first time.
"""

from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import PromptTemplate
from langchain_core.runnables import RunnableParallel, RunnablePassthrough
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_huggingface import HuggingFaceEmbeddings, HuggingFacePipeline
from rag import PASSAGES, QUESTION
from sentence_transformers import CrossEncoder

import graphprof

embeddings = HuggingFaceEmbeddings(model_name="sentence-transformers/all-MiniLM-L6-v2")
retriever = InMemoryVectorStore.from_texts(PASSAGES, embeddings).as_retriever().with_config(run_name="retriever")
cross_encoder = CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2")
prompt = PromptTemplate.from_template("{context}\n\nQuestion: {question}\nAnswer:", name="prompt")
llm = HuggingFacePipeline.from_model_id(
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "text-generation",
    pipeline_kwargs={"max_new_tokens": 12, "do_sample": False, "return_full_text": False},
    name="llm",
)


def rerank(found):
    passages = [document.page_content for document in found["documents"]]
    scores = cross_encoder.predict([(found["question"], passage) for passage in passages])
    return {"context": passages[scores.argmax()], "question": found["question"]}


retrieve = RunnableParallel(documents=retriever, question=RunnablePassthrough())
chain = (retrieve | rerank | prompt | llm | StrOutputParser()).with_config(run_name="rag")

if __name__ == "__main__":
    print(chain.invoke(QUESTION), end="\n\n")
    print(graphprof.profile(chain, QUESTION, repeats=3, layers=0).table(depth=1), end="\n\n")

    with graphprof.Profiler(chain, layers=0) as profiler:
        for _ in range(3):
            list(chain.stream(QUESTION))
    print(profiler.report().table(depth=1, columns=["calls", "p50_s", "first_item_s", "total_pct"]))
