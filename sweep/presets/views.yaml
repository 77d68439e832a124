# Compares recipes of relightable views by fine-tuning the shipped model. It needs the `render` extra, `--furniture`,
# `--skies` and `--textures`. Each baseline differs from `views` in one respect. Add `--stacks DIR` to evaluate on real
# scenes, which this preset does not train on. On a GPU, raise `train.images` and `train.paradigm.views.count`.
score_test: false
promote: never
benchmark_margin: 0.5
train:
  trials: 7
  compare_baselines: true
  finalists: 1
  reports: 1
  start_from: shipped
  images: 1200
  batch: 8
  real_share: 0
  stack_share: 0
  network: {tile_px: 224}
  averaging: {ema: []}
  optimiser: {kind: muon, rate: 4.0e-4, weight_decay: 0.05, decay: 0.7}
  loss: {albedo: 0.3, shading: 0, colour: 0.5, scale_invariant: 1, colour_gradient: 2.5, adversarial: 0}
  paradigm:
    seed: 2
    dictionary_size: 500
    mixture: {paper: 0, room_views: 3, object_views: 2, street_views: 1.5, ground_views: 1.5}
    views:
      count: 30
      tracing: {furniture: 0.8, skies: 0.7}
      patterns: {count: 500, photographed: 0.65}
    colour: {spread: 0.03}
    camera: {blur: 0.5, noise: 0.012, tone: 0.5, exposure: 0.35, jpeg: 0.04, in_albedo: true}
  baselines:
    views: {}
    generated_scenes: {paradigm.views.tracing: {furniture: 0, skies: 0}}
    no_relief: {paradigm.views.materials.relief: 0}
    no_paint: {paradigm.views.materials.painted: 0}
    no_dark: {paradigm.views.materials.dark: 0}
    less_texture: {paradigm.views.materials.textured: 0.15}
    more_rooms: {paradigm.mixture: {room_views: 5, object_views: 1, street_views: 1, ground_views: 1}}
  cases:
    recipe:
      sampled:
        paradigm.views.materials.relief: {uniform: [0.2, 0.8]}
        paradigm.views.materials.painted: {uniform: [0.1, 0.5]}
        optimiser.rate: {log: [2.0e-4, 1.0e-3]}
