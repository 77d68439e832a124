"""Definitions of the HTML report's terms, each shown below the block that first uses it."""

import re

# Each key is the displayed term, followed by "|" and any other spellings that match it.
SWEEP_TERMS = {
    "trial|trials": "One run with one set of hyperparameter values.",
    "baseline|baselines": "A trial with fixed settings from the spec. It runs first, as the "
    "reference for the sampled trials.",
    "CI|interval|intervals": "Confidence interval. A difference is not significant if its "
    "interval includes 0.",
    "paused": "Suspended at a checkpoint in favour of more promising trials. It may resume if "
    "the budget is raised.",
    "pruned": "Stopped early, permanently, because its intermediate scores were poor.",
    "stopped by user": "Ended by a person, permanently. The trial is not ranked or rerun.",
    "unfinished": "The trial was running when its sweep stopped. It resumes with the sweep.",
    "step": "A trial's progress in its own unit, such as epochs or training images.",
    "importance": "This parameter's fraction of the score variance that an additive model "
    "explains, over the sampled values.",
    "finalist|finalists": "One of the top trials, selected for extra seeds or the next stage.",
    "seed|seeds": "The random seed. Repeating a trial with other seeds measures run-to-run noise.",
    "Pareto front": "The trials that no other trial dominates: any trial that is better on one "
    "objective is worse on another.",
    "constraint|constraints|infeasible": "A bound on a metric. A trial that violates one is "
    "infeasible and is not ranked.",
}
IMAGE_TERMS = {
    "train": "The stage that trains decomposers: networks that split a photo into albedo and "
    "shading.",
    "refine": "The stage that tunes the inference settings of the trained networks.",
    "initial model|the start": "The model in `train.start_from`, which training starts from.",
    "shipped model": "The pretrained decomposer that is included in this package.",
    "champion": "The MLflow registry alias of the model version to use.",
    "challenger": "The MLflow registry alias of the latest version that was not promoted.",
    "select": "The validation split, which scores the trials and selects the best one.",
    "test": "The held-out split that is scored only after the best trial has been selected.",
    "gate": "A second held-out split, used only to decide promotion to champion.",
    "albedo": "Surface reflectance: colour without the lighting. Photo = albedo × shading.",
    "shading": "The illumination that reaches each surface.",
    "stack_error": "The albedo's variation across lighting conditions plus its loss of texture. "
    "Lower is better, and the unprocessed photo scores 1.",
    "stacks": "Sets of aligned photos of one scene under different lighting.",
    "light_left": "The term of stack_error that measures lighting remaining in the albedo.",
    "texture_lost": "The term of stack_error that measures texture missing from the albedo.",
    "WHDR|whdr_ratio|whdr_difference": "Weighted human disagreement rate: the weighted fraction "
    "of “which point is darker?” labels that the albedo contradicts. Lower is better. "
    "`whdr_ratio` compares two points by their ratio, and `whdr_difference` by their difference.",
    "equal, unequal|unequal": "WHDR on the point pairs labelled equal, and on those labelled "
    "unequal.",
    "official": "WHDR at the benchmark's standard threshold.",
    "threshold": "The minimum albedo difference at which two points are predicted to be unequal.",
    "benchmark": "The labelled images on which models are evaluated.",
    "margin|benchmark_margin": "The maximum regression on the benchmark, relative to the "
    "reference model, that is allowed when the search optimises stack_error.",
    "lmse": "Local mean squared error: the scale-invariant error of albedo and shading in small "
    "windows.",
    "albedo_error": "The scale-invariant error against the ground-truth albedo.",
    "albedo_colour_error": "The mean angle, in degrees, between the predicted and the "
    "ground-truth albedo colour.",
    "chroma": "The albedo's colour saturation as a fraction of the photo's.",
    "indecision": "How strongly albedo and shading vary together. Lower is better.",
    "residual": "The reconstruction error between the photo and the predicted albedo × shading.",
    "retinex": "A classical method without training: it assigns large gradients to albedo and "
    "the rest to shading.",
    "high_pass": "A filter without training: it assigns fine detail to albedo and the rest to "
    "shading.",
    "constant": "A trivial method that predicts a uniform grey albedo.",
    "simulated test sets": "Random subsets of 20% of the images, as in Forsyth and Rock's paper.",
    "illuminant": "The colour of the light source, and the stage that tunes its estimator.",
    "prior|priors": "The probability distribution over illuminant colours before a photo is seen.",
    "angular_error|angular error": "The angle, in degrees, between the estimated and the true "
    "illuminant.",
    "epsilon_a|ε_a": "The error in predicting the colour that an observer perceives as grey.",
    "u′v′": "CIE 1976 chromaticity coordinates: colour without brightness.",
    "D65": "The CIE standard illuminant for average daylight.",
    "grey world": "A method that estimates the illuminant as the photo's mean colour.",
    "held out|held-out": "Evaluated on data that was not used for fitting or selection.",
}


class Glossary:
    """The terms that have not been defined on the page yet."""

    def __init__(self, has_image_terms: bool) -> None:
        self._undefined = SWEEP_TERMS | (IMAGE_TERMS if has_image_terms else {})

    def take_definitions(self, text: str) -> dict[str, str]:
        """Remove and return the definitions of the terms in `text`, in order of appearance."""
        offsets = {}
        for pattern in self._undefined:
            if match := re.search(rf"(?<!\w)({pattern})(?!\w)", text, re.IGNORECASE):
                offsets[pattern] = match.start()
        return {
            pattern.partition("|")[0]: self._undefined.pop(pattern)
            for pattern in sorted(offsets, key=offsets.__getitem__)
        }
