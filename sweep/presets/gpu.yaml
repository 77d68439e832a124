# Compares the paper's recipe with path-traced scenes, training from scratch. It takes about an hour on one GPU,
# and needs the `render` extra.
train:
  trials: 16
  minutes: 40
  gpus: 1
  reports: 4
  grace: 1
  scored_images: 48
  finalists: 2
  seeds: 2
  images: 2000000
  batch: 128
  averaging: {ema: [0.5, 0.9, 0.99]}
  network: {size: medium}
  paradigm: {dictionary_size: 16000}
  baselines: {paper: {}}
  cases:
    recipe:
      paradigms:
        paradigm.variant: {choice: [base, dark, fragmented_albedo, fragmented_shading]}
        paradigm.colour.spread: {uniform: [0.05, 0.5]}
        discriminator.patch_px: {choice: [22, 48]}
        loss.adversarial: {log: [0.002, 0.1]}
      scenes:
        real_share: 0
        network: {albedo: quotient, colour: local}
        optimiser: {kind: muon, rate: {log: [1.0e-3, 3.0e-3]}, weight_decay: 0.05}
        loss: {albedo: 0.3, shading: 0, colour: 0.8, scale_invariant: 1, gradient: {log: [0.7, 4]}, adversarial: 0}
        paradigm:
          mixture: {paper: 0, scenes: 1, shapes: {uniform: [0.05, 0.5]}}
          colour: {spread: 0.03}
          camera: {blur: 0.7, noise: 0.015, tone: 0.3, exposure: 0.35, jpeg: 0.04}
refine:
  trials: 40
  minutes: 10
  gpus: 1
  minimize: seconds
  balance: 1
  working_px: {choice: [208, 256, 384]}
  tiles: {choice: [5, 7, 15]}
  scales: {choice: [1, 3, 5]}
  flips: {choice: [none, image]}
illuminant:
  trials: 12
