# Tune an unmodified training script: sweep run examples/script/spirals.yaml
custom:
  spirals:
    command: python train.py --lr {lr} --width {width} --epochs {epochs} --seed {seed} --out {checkpoints}
    pattern: 'epoch (?P<epoch>\d+): val loss (?P<loss>\S+), accuracy (?P<accuracy>\S+)'
    resumable: true  # the script resumes from the checkpoint in --out, so its trials can be paused
    minimize: loss
    trials: 12
    seeds: 2
    lr: {log: [1e-4, 1e-1]}
    width: {choice: [16, 64, 128]}
    epochs: 10
