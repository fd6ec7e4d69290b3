"""Answers from a few notes: embeddings find some, a reranker picks, and a chat model writes."""

import sys

import inferry

NOTES = [
    "The boiler is serviced every October by Harbour Heating.",
    "The spare key is in the blue tin, on the top shelf of the shed.",
    "Bins go out on Tuesday night, and recycling every second week.",
    "The shed's roof was felted again in 2023.",
    "The water's stopcock is under the kitchen sink, behind the bucket.",
    "The car key needs a CR2032 battery.",
]
question = " ".join(sys.argv[1:]) or "Where is the spare key?"

with inferry.Session() as session:
    embed = session.pipeline("feature-extraction", "sentence-transformers/all-MiniLM-L6-v2")
    rerank = session.pipeline("text-ranking", "cross-encoder/ms-marco-MiniLM-L6-v2")
    chat = session.text("HuggingFaceTB/SmolLM2-360M-Instruct")

    similarity = embed(NOTES) @ embed(question)
    nearest = [NOTES[index] for index in similarity.argsort()[::-1][:4]]
    best = rerank({"query": question, "documents": nearest}, top_n=2, return_documents=True)
    notes = "\n".join(each.text for each in best)
    prompt = f"Notes:\n{notes}\n\nAnswer from the notes: {question}"
    print(chat.generate(prompt, max_tokens=60).text)
