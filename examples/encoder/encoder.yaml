# Tune a custom network and loss: sweep run examples/encoder/encoder.yaml
# It requires `pip install timm`. timm downloads the encoder's weights (47 MB) from Hugging Face.
train:
  trials: 6
  images: 4000
  batch: 16
  reports: 4
  scored_images: 16
  real_share: 0
  optimiser.rate: {log: [3e-4, 3e-3]}
  optimiser.rate_factors.encoder: {log: [0.03, 1]}  # pretrained weights often need a lower rate
  paradigm:
    mixture: {paper: 0, shapes: 1}
    colour.spread: 0.03
    dictionary_size: 2000
  network:
    custom: encoder.py:PretrainedUNet
    albedo: quotient
    tile_px: 96
    arguments:
      encoder: resnet18.a1_in1k
      depth: {int: [2, 4]}
      width: {choice: [16, 32]}
      frozen: {choice: [true, false]}
  loss:
    adversarial: 0
    albedo: 0.3
    shading: 0
    scale_invariant: 1
    gradient: 1.7
    custom: encoder.py:flat_albedo
    arguments.weight: {log: [0.1, 10]}
