# Searches the training data mixture by fine-tuning the shipped model. It needs the `render` extra.
# Each baseline differs from `mixed` in one respect. Add `--stacks DIR` to evaluate on real scenes, which this preset
# does not train on. On a GPU, raise `train.images` and `train.trials`.
score_test: false
promote: never
benchmark_margin: 0.25
train:
  trials: 10
  compare_baselines: true
  finalists: 1
  reports: 1
  start_from: shipped
  images: 2560
  batch: 16
  real_share: 0
  stack_share: 0
  averaging: {ema: []}
  optimiser: {kind: muon, rate: 4.0e-4, weight_decay: 0.05, decay: 0.7}
  loss: {albedo: 0.3, shading: 0, colour: 0.5, scale_invariant: 1, colour_gradient: 2.5, adversarial: 0}
  paradigm:
    dictionary_size: 2000
    seed: 1
    mixture: {paper: 0, scenes: 1, sun: 0.55, outdoors: 0.55, objects: 0.35}
    scenes: {surfaces: {darkest: 0.08}}
    sun: {surfaces: {darkest: 0.1}}
    objects: {surfaces: {darkest: 0.1}}
    colour: {spread: 0.03}
    camera: {blur: 0.7, noise: 0.012, tone: 0.5, exposure: 0.35, jpeg: 0.04, in_albedo: true}
  baselines:
    mixed: {}
    rooms_only: {paradigm.mixture: {sun: 0, outdoors: 0, objects: 0}}
    more_rooms: {paradigm.mixture.scenes: 2.2}
    no_sun: {paradigm.mixture.sun: 0}
    no_outdoors: {paradigm.mixture.outdoors: 0}
    no_objects: {paradigm.mixture.objects: 0}
    relit: {paradigm.mixture.relit: 0.3, paradigm.relit.context: photo}
    grey_gradient: {loss: {gradient: 2.5, colour_gradient: 0}}
    grain_in_shading: {paradigm.camera.in_albedo: false}
  cases:
    recipe:
      sampled:
        paradigm.mixture.sun: {uniform: [0.3, 0.9]}
        paradigm.mixture.outdoors: {uniform: [0.3, 0.9]}
        paradigm.mixture.objects: {uniform: [0.2, 0.6]}
        loss.colour_gradient: {log: [2, 8]}
        optimiser.rate: {log: [2.0e-4, 1.0e-3]}
