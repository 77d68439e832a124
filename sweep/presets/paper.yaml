# Forsyth and Rock's training: 32M images in batches of 128, with dictionaries of 4,000 samples. It needs a GPU.
# Add `--benchmark iiw` to use their photos and judgements.
metric: whdr_difference
train:
  trials: 0
  baselines: {base: {}}
  reports: 32
  images: 32000000
  batch: 128
  network: {size: large}
  discriminator: {width: 32}
  optimiser: {rate: 5.0e-4}
  averaging: {ema: [0.9], checkpoints: [10], every_images: 5000}
  paradigm: {dictionary_size: 4000}
refine:
  trials: 0
  working_px: 512
  baselines:
    base: {weights: ema-0.9, tiles: 7, scales: 3, post_iterations: 0, remainder: shading}
    bba: {weights: ema-0.9, tiles: 15, scales: 5, post_iterations: 0, remainder: shading}
    bbap: {weights: ema-0.9, tiles: 15, scales: 5, post_per_scale: true}
    bbaf: {weights: ema-0.9, tiles: 15, scales: 5, post_iterations: 0, remainder: shading, flips: image}
illuminant: null
