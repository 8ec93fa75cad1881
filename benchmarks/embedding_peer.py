"""Times sentence-transformers in this process, for `benchmarks.embeddings`.

It imports nothing of Muntin, since the ONNX back end needs an environment with an older transformers. It reads a job as
JSON, and prints the seconds that each of the job's cases took.
"""

import json
import sys
import time

from sentence_transformers import SentenceTransformer


def main() -> None:
    job = json.load(sys.stdin)
    model = SentenceTransformer(job["model"], backend=job["backend"], device="cpu")
    texts = job["texts"]
    model.encode(texts[:64])
    seconds = []
    for case in job["cases"]:
        began = time.perf_counter()
        for start in range(0, len(texts), case["texts_per_call"]):
            model.encode(texts[start : start + case["texts_per_call"]], batch_size=case["batch_size"])
        seconds.append(time.perf_counter() - began)
    print(json.dumps(seconds))


if __name__ == "__main__":
    main()
