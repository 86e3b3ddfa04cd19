"""Measures the time and the memory that `corpus:PATH` takes, and the time of one look-up.

python benchmarks/corpus_index.py FOLDER
"""

import argparse
import random
import time

from specrace.analysis.hardware import peak_memory_bytes
from specrace.speculation.drafters.corpus import CorpusIndex
from specrace.utils.user_files import to_strict_json

NUM_LOOKUPS = 20_000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", help="a file or a folder")
    path, started_s = parser.parse_args().path, time.perf_counter()
    index = CorpusIndex(path)
    index_s = time.perf_counter() - started_s

    contexts = [index.continuation(start, 96) for start in random.Random(0).choices(range(len(index)), k=NUM_LOOKUPS)]
    started_s = time.perf_counter()
    for context in contexts:
        index.occurrences(context, 8)
    lookup_s = (time.perf_counter() - started_s) / NUM_LOOKUPS
    figures = {"text_bytes": len(index), "index_s": index_s, "peak_bytes": peak_memory_bytes(), "lookup_s": lookup_s}
    print(to_strict_json(figures))


if __name__ == "__main__":
    main()
