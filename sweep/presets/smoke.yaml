# Runs every stage with a minimal budget, in about a minute. Its models never replace a champion.
promote: if_first
train:
  trials: 3
  reports: 3
  grace: 1
  scored_images: 12
  images: 960
  batch: 16
  network: {size: tiny}
  averaging: {ema: [0.5], every_images: 160}
  paradigm:
    dictionary_size: 128
    variant: {choice: [base, dark]}
  discriminator:
    width: 8
    patch_px: {choice: [10, 22]}
refine:
  trials: 3
  working_px: 256
  tiles: {choice: [2, 3]}
  scales: 1
illuminant:
  trials: 3
  folds: 0
  resamples: 10
  polish_steps: 40
  resolution: {grid_step: 0.005}
  sampling:
    draws: 4
    sigma_deg: {choice: [0, 4]}
