"""Compare decomposition methods, with 95% intervals over images.

Usage: python -m benchmarks.quality BENCHMARK SPLIT METHOD...

A METHOD is a model file, `shipped` or a baseline's name. WHDR uses its best ratio threshold.
"""

import sys

from ipd.evaluation.baselines import BASELINES
from ipd.evaluation.download import find_benchmark
from ipd.evaluation.scoring import create_method_predictor, score_items
from ipd.inference.model import Model
from ipd.statistics import bootstrap_mean

if __name__ == "__main__":
    name, split, *methods = sys.argv[1:]
    benchmark, reference_values = find_benchmark(name), None
    metric = benchmark.resolve_metric(None)
    for method in methods:
        decompose = BASELINES.get(method) or Model.load(None if method == "shipped" else method)
        scores = score_items(create_method_predictor(decompose), benchmark.get_split(split))
        table = scores.to_table(metric, scores.find_best_threshold(metric))
        values = table[metric].to_numpy()
        reference_values = values if reference_values is None else reference_values
        intervals = (
            "{:.4f} ({:.4f} to {:.4f})".format(*bootstrap_mean(values, reference))
            for reference in (None, reference_values)
        )
        other_metrics = table.drop(columns=metric).mean().round(3).to_dict()
        print(
            f"{method}: {metric} {next(intervals)}; minus the first {next(intervals)}; "
            f"{other_metrics}",
            flush=True,
        )
