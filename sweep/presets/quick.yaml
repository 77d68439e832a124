# An introductory sweep that takes minutes on a laptop. It fine-tunes the shipped model on lighting that is not in its
# training data: caustics on the floors of rendered pools. Use `--stacks DIR` or `--benchmark DIR` for your images.
stacks: pools
train:
  trials: 4
  reports: 2
  grace: 1
  scored_images: 24
  start_from: shipped
  images: 768
  batch: 16
  real_share: 0
  stack_share: 0.5
  optimiser:
    kind: muon
    rate: {log: [1.2e-5, 2.0e-5]}  # a higher rate exceeds benchmark_margin on the test rooms
  loss:
    albedo: 0.3
    shading: 0
    colour: 0.5
    scale_invariant: 1
    colour_gradient: 2.5
    adversarial: 0
    stack: {log: [1, 3]}
  averaging: {ema: []}
  paradigm:
    dictionary_size: 320
    # Relit photos limit the drift from the initial model, and need no renderer.
    mixture: {paper: 0, relit: 1, sun: 0.3}
    colour: {spread: 0.03}
    camera: {blur: 0.7, noise: 0.012, tone: 0.3, exposure: 0.35, jpeg: 0.04, in_albedo: true}
refine:
  trials: 4
  contrast: {uniform: [0.9, 1.3]}
  baselines:
    as_trained: {}
illuminant:
  trials: 6
  folds: 2
  resamples: 20
