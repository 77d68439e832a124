# Fine-tunes the shipped model on your stacks, in about 40 core-minutes. It is the default with `--stacks`.
# It replays the data that the initial model was trained on, which keeps its benchmark score. For the shipped model,
# that needs the `render` extra.
stacks: pools
train:
  trials: 6
  reports: 2
  grace: 1
  scored_images: 24
  start_from: shipped
  images: 800
  batch: 8
  real_share: 0
  stack_share: 0.5
  network.tile_px: 224  # close to the field of view during inference
  optimiser:
    kind: muon
    rate: {log: [7.0e-5, 1.5e-4]}
  loss:
    albedo: 0.3
    shading: 0
    colour: 0.5
    scale_invariant: 1
    colour_gradient: 2.5
    adversarial: 0
    stack: {log: [0.6, 1.5]}
    stack_per_pair: true
  averaging: {ema: []}
  paradigm:
    dictionary_size: 500
    mixture: {paper: 0, replay: 1}
    views: {count: 30, patterns: {count: 200}}
refine:
  trials: 5
  contrast: {uniform: [0.95, 1.15]}
  baselines:
    as_trained: {}
illuminant:
  trials: 6
  folds: 2
  resamples: 20
