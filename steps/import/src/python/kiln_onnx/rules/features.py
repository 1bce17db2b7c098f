"""The operators on numbers with which scikit-learn's pipelines prepare their features."""

import itertools

import numpy as np

from ..value import Call, Refused, Value
from .table import rule


@rule("ai.onnx.ml.Binarizer")
def binarizer(call: Call) -> Value:
    x = call[0]
    return ((x if x.is_float else x.cast(np.float32)) > call.get("threshold", 0.0)).cast(x.dtype)


@rule("ai.onnx.ml.ArrayFeatureExtractor")
def feature_extractor(call: Call) -> Value:
    x = call[0].reshape([1, -1]) if call[0].rank == 1 else call[0]
    return x.take(call[1].reshape([-1]), -1)


@rule("TfIdfVectorizer")
def term_frequencies(call: Call) -> Value:
    if call.get("pool_int64s") is None:
        raise Refused("it counts strings, and only integers are supported")
    graph, pool, places = call.graph, np.array(call.get("pool_int64s")), np.array(call.get("ngram_indexes"))
    rows = call[0].cast(np.int64).reshape([-1, call[0].dim(-1), 1])
    counts = []
    for size, (start, end) in enumerate(itertools.pairwise([*call.get("ngram_counts"), len(pool)]), 1):
        grams = pool[start:end].reshape(-1, size)
        total = graph.full([rows.dim(0), len(grams)], 0, np.float32)
        is_counted = len(grams) and call.get("min_gram_length") <= size <= call.get("max_gram_length")
        for gap in range(1, 2 + (call.get("max_skip_count") if size > 1 else 0)) if is_counted else ():
            if (starts := rows.dim(1) - gap * (size - 1)) > 0:
                hits = graph.constant(True)
                for item in range(size):
                    hits &= rows.slice(1, item * gap, item * gap + starts).equals(grams[:, item])
                total += hits.cast(np.float32).reduce("Sum", [1], keep=False)
        counts.append(total)
    zeros = graph.full([rows.dim(0), int(places.max()) + 1], 0, np.float32)
    targets = np.broadcast_to(places, [rows.dim(0), len(places)])
    result = graph.op("ScatterElements", zeros, targets, graph.concat(counts, 1), axis=1, reduction="add")
    result = result.op("Min", 1) if call.get("mode") == "IDF" else result
    result = result * call.get("weights", 1) if call.get("mode") != "TF" else result
    return result.reshape([*call[0].dims[:-1], -1])
