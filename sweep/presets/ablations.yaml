# The paper's ablations, reported as a table and box plots. Set the training length with `--set train.images=N`.
# `cgi` trains on path-traced tiles, and needs the `render` extra.
metric: whdr_difference
promote: never
train:
  trials: 0
  compare_baselines: true
  finalists: 1
  reports: 2
  images: 24000
  batch: 32
  averaging: {ema: [0.9], checkpoints: [5], every_images: 640}
  paradigm: {dictionary_size: 4000}
  baselines:
    base: {}
    no_adversary: {loss: {adversarial: 0}}
    no_residual: {loss: {residual: 0}}
    dark: {paradigm: {variant: dark}}
    fragmented_albedo: {paradigm: {variant: fragmented_albedo}}
    fragmented_shading: {paradigm: {variant: fragmented_shading}}
    cgi: {paradigm: {mixture: {paper: 0, scenes: 1}}}
    bars: {paradigm: {bars: {count: 6}}}
    patch_10: {discriminator: {patch_px: 10}}
    patch_22: {discriminator: {patch_px: 22}}
    patch_29: {discriminator: {patch_px: 29}}
    patch_128: {discriminator: {patch_px: 128}}
refine:
  trials: 0
  # Score the network's raw albedo, as the paper does except in its post-processing experiment.
  post_iterations: 0
  remainder: shading
  baselines:
    base: {weights: ema-0.9}
    last_weights: {weights: last}
    checkpoint_mean: {weights: mean-5}
    least_averaging: {weights: ema-0.9, tiles: 1, scales: 1}
    more_averaging: {weights: ema-0.9, tiles: 15, scales: 5}
    image_flips: {weights: ema-0.9, flips: image}
    tile_flips: {weights: ema-0.9, flips: tile}
    post_processed: {weights: ema-0.9, post_iterations: 2, post_per_scale: true, remainder: albedo}
